// The admin page: signing in, and showing the section that the address names.
//
// A section has `load(params)`, which fetches, and `show(data, params)`, which draws. It may have `actions` for its
// buttons, and `everyMs` to be loaded again that often. With `filtersItself`, new params need no new data.

import { call } from "../api.js";
import { byId, patch, showMessage } from "../dom.js";
import { handleActions } from "./actions.js";
import { changeFilters, readAddress } from "./address.js";
import bans from "./bans.js";
import batches from "./batches.js";
import groups from "./groups.js";
import keys from "./keys.js";
import overview from "./overview.js";
import people from "./people.js";
import requests from "./requests.js";
import { forgetKey, saveKey, savedKey } from "./session.js";
import usage from "./usage.js";

const SECTIONS = { overview, requests, keys, people, groups, bans, usage, batches };
const LISTS = ["keys", "people", "groups", "bans"];
const TYPING_MS = 200;
const RETRY_MS = 3000;

const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];

let isSignedIn = false;
let shown = {}; // the section's name, and its data once that has come
let newest = 0;
let timer;

async function load() {
  const [turn, section, { params }] = [++newest, SECTIONS[shown.name], readAddress()];
  clearTimeout(timer);
  if (!isSignedIn) return;
  const [data, error] = await section.load(params).then((value) => [value], (reason) => [null, reason]);
  if (turn !== newest) return;
  const isMistake = error?.status === 400;
  showMessage(byId("trouble"), error && `${error.message}${isMistake ? "" : " What you see may be out of date."}`);
  byId("dashboard").classList.toggle("stale", Boolean(error));
  byId("dashboard").ariaBusy = false;
  const pause = error ? !isMistake && RETRY_MS : section.everyMs?.(data);
  if (pause && !document.hidden) timer = setTimeout(load, pause);
  if (!error) section.show((shown.data = data), readAddress().params);
}

function followAddress() {
  const { name: asked, params } = readAddress();
  const name = Object.hasOwn(SECTIONS, asked) ? asked : "overview";
  const [section, panel] = [SECTIONS[name], document.querySelector(`[data-section=${name}]`)];
  const isNew = name !== shown.name;
  for (const field of all(".filters [name]", panel)) {
    if (isNew || field !== document.activeElement) field.value = params[field.name] ?? "";
  }
  if (isNew) {
    for (const other of all("[data-section]")) other.hidden = other !== panel;
    for (const link of all("nav a")) {
      link.ariaCurrent = link.hash === `#${name}` || link.dataset.also?.split(" ").includes(name) ? "page" : null;
    }
    byId("lists").hidden = !LISTS.includes(name);
    document.title = `${panel.ariaLabel} · Admin · llm-server`;
    if (shown.name) {
      panel.focus({ preventScroll: true });
      scrollTo(0, 0);
    }
    shown = { name };
  }
  if (section.filtersItself && shown.data) {
    section.show(shown.data, params);
  } else {
    byId("dashboard").ariaBusy = true;
    load();
  }
}

for (const form of all(".filters")) {
  let typing;
  function apply() {
    clearTimeout(typing);
    if (form.checkVisibility()) changeFilters({ ...Object.fromEntries(new FormData(form)), before: "", rows: "" });
  }
  form.addEventListener("input", ({ target }) => {
    clearTimeout(typing);
    typing = setTimeout(apply, target.type === "search" ? TYPING_MS : 0);
  });
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("keydown", (event) => {
    if (event.key !== "ArrowDown" || event.target.type !== "search") return;
    event.preventDefault();
    form.closest("[data-section]").querySelector("tbody :is(a, button)")?.focus();
  });
}

function setSignedIn(value, reason = "") {
  isSignedIn = value;
  byId("sign-in").hidden = value;
  byId("dashboard").hidden = byId("sign-out").hidden = byId("sections").hidden = !value;
  showMessage(byId("sign-in-error"), reason);
  shown = {};
  if (value) {
    followAddress();
  } else {
    newest++;
    forgetKey();
    for (const dialog of all("dialog")) dialog.close();
    for (const node of all("[data-live]")) patch(node);
    byId("admin-key").focus();
  }
}

byId("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("admin-key").value.trim();
  const error = await call("GET", "admin/api/overview", key).then(() => null, (reason) => reason);
  // A 503 comes only after the key was accepted. Keys and usage can be seen while the queue is away.
  if (error && error.code !== "queue_unavailable") {
    showMessage(byId("sign-in-error"), error.status === 401 ? "This is not the admin key." : error.message);
    return;
  }
  saveKey(key);
  byId("admin-key").value = "";
  setSignedIn(true);
});
byId("sign-out").addEventListener("click", async () => {
  try {
    if (!savedKey()) await call("POST", "account/api/sign-out");
    setSignedIn(false);
  } catch (error) {
    showMessage(byId("trouble"), `You are still signed in. ${error.message}`);
  }
});
addEventListener("signed-out", () => {
  if (isSignedIn) setSignedIn(false, savedKey() ? "The admin key has changed. Enter the new one." : "Please sign in again.");
});
addEventListener("hashchange", () => isSignedIn && followAddress());
addEventListener("refresh", load);
document.addEventListener("visibilitychange", () => !document.hidden && SECTIONS[shown.name]?.everyMs && load());
handleActions(Object.assign({ refresh: load }, ...Object.values(SECTIONS).map((section) => section.actions)));

if (savedKey()) setSignedIn(true);
const signOn = await call("GET", "account/api/sign-on").catch(() => ({}));
if (signOn.enabled) Object.assign(byId("sign-on"), { href: "account/sign-in?next=admin", hidden: false });
if (!isSignedIn && byId("sign-in").hidden) {
  setSignedIn(Boolean(signOn.enabled) && (await call("GET", "admin/api/overview").then(() => true, () => false)));
}
