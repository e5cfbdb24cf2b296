// Runs the action that a button names, with the button's data- attributes, and says how it went.

import { byId, el, patch } from "../dom.js";

const TOAST_MS = 6000;
const DOUBLE_TAP_MS = 350;
const DOUBLE_TAP_PIXELS = 20;

let toastTimer;

export function toast(text, style = "") {
  byId("toast").className = `banner ${style}`;
  patch(byId("toast"), text);
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => patch(byId("toast")), TOAST_MS);
}

export const saved = (name, { warnings = [] }) => toast([`${name} is saved.`, ...warnings].join(" "));

// `label` says what the button acts on, for a screen reader.
export function button(text, label, data, style = "quiet") {
  const attributes = Object.fromEntries(Object.entries(data).map(([name, value]) => [`data-${name}`, value]));
  return el("button", { class: style, "aria-label": label, title: label, ...attributes }, text);
}

export function handleActions(actions) {
  const running = new Set();
  ignoreRepeats();
  document.addEventListener("click", async ({ target }) => {
    const data = { ...target.closest("[data-action]")?.dataset };
    const subject = JSON.stringify(data);
    if (!data.action || running.has(subject)) return;
    running.add(subject);
    try {
      await actions[data.action](data);
    } catch (error) {
      toast(error.message, "bad");
    }
    running.delete(subject);
  });
}

// By a second click, another button may have come to lie under the pointer: the next row's, or a dialog's.
function ignoreRepeats() {
  let last = { timeStamp: -Infinity };
  function ignoreSecondClick(event) {
    const isNear = Math.hypot(event.x - last.x, event.y - last.y) < DOUBLE_TAP_PIXELS;
    const isDoubleTap = event.pointerType === "touch" && isNear && event.timeStamp - last.timeStamp < DOUBLE_TAP_MS;
    last = event;
    if ((event.detail > 1 || isDoubleTap) && event.target.closest("button:not(.sort)")) {
      event.preventDefault();
      event.stopPropagation();
    }
  }
  addEventListener("click", ignoreSecondClick, true);
  addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault(), true);
}

export function download(name, content) {
  const address = URL.createObjectURL(new Blob([content], { type: "text/csv" }));
  el("a", { href: address, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(address), 60_000);
}
