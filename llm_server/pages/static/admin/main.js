// The admin page: signing in, and showing the section that the address names.
//
// A section has `load(params)`, which fetches, and `show(data, params)`, which draws. It may have `actions` for its
// buttons, and `everyMs` to be loaded again that often. With `filtersItself`, new params need no new data.

import { call } from "../api.js";
import { byId, patch, showMessage } from "../dom.js";
import { handleActions, toast } from "./actions.js";
import { changeFilters, readAddress } from "./address.js";
import audit from "./audit.js";
import bans from "./bans.js";
import batches from "./batches.js";
import groups from "./groups.js";
import tokens from "./join-tokens.js";
import keys from "./keys.js";
import overview from "./overview.js";
import people from "./people.js";
import plan from "./plan.js";
import requests from "./requests.js";
import { actor, admin, forgetKey, saveKey, savedKey } from "./calls.js";
import usage from "./usage.js";

const SECTIONS = { audit, overview, requests, keys, people, groups, bans, tokens, usage, batches, plan };
const LISTS = ["keys", "people", "groups", "bans", "audit"];
const FOR_GROUP_ADMINS = ["keys", "groups", "usage"];
const MAY_BE_A_KEY = /^[!-~]{12,}$/;
const HAS_A_KEY = /\b(sk-[\w-]{16,}|admin-[\w-]{40,})/;
const TYPING_MS = 200;
const RETRY_MS = 3000;

const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];

let isSignedIn = false;
let shown = {}; // the section's name, and its data once that has come
let newest = 0;
let timer;

async function load() {
  const [ticket, section, { params }] = [++newest, SECTIONS[shown.name], readAddress()];
  clearTimeout(timer);
  if (!isSignedIn) return;
  const [data, error] = await section.load(params).then((value) => [value], (reason) => [null, reason]);
  if (ticket !== newest) return;
  const isMistake = error?.status === 400;
  showMessage(byId("trouble"), error && `${error.message}${isMistake ? "" : " What you see may be out of date."}`);
  byId("dashboard").classList.toggle("stale", Boolean(error));
  byId("dashboard").ariaBusy = false;
  const pause = error ? !isMistake && RETRY_MS : section.everyMs?.(data);
  if (pause && !document.hidden) timer = setTimeout(load, pause);
  if (!error) section.show((shown.data = data), readAddress().params);
}

const mayOpen = (name) => Object.hasOwn(SECTIONS, name) && (!actor.groups || FOR_GROUP_ADMINS.includes(name));

function followAddress() {
  const { name: asked, params } = readAddress();
  const name = [asked, "overview", "keys"].find(mayOpen);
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
    if (shown.name || shown.takesFocus) {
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

// Filters go into the address, and so into the browser's history. A pasted key gives way to its name first.
async function withoutKeys(field) {
  const text = field.value.trim();
  const key = text.match(HAS_A_KEY)?.[0] ?? text.match(MAY_BE_A_KEY)?.[0];
  if (!key) return;
  const { name } = await admin("POST", "keys/lookup", { key }).catch(() => ({}));
  if (field.value.trim() !== text || !(name || HAS_A_KEY.test(text))) return;
  field.value = name ?? "";
  if (!name) toast("No key that you may see has that secret.", "bad");
}

for (const form of all(".filters")) {
  let typing;
  async function apply() {
    const ticket = typing;
    await Promise.all(all("[type=search]", form).map(withoutKeys));
    if (ticket === typing && form.checkVisibility()) changeFilters({ ...Object.fromEntries(new FormData(form)), before: "", rows: "" });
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

// `me` is what admin/api/me answered, or null to sign out.
function setSignedIn(me, reason = "") {
  const value = Boolean(me);
  const takesFocus = !byId("sign-in").hidden;
  isSignedIn = value;
  Object.assign(actor, { id: null, groups: null }, me);
  for (const link of all("nav a")) link.hidden = !mayOpen(link.hash.slice(1));
  for (const node of all("[data-action=newGroup]")) node.hidden = Boolean(actor.groups);
  for (const dialog of all("dialog")) dialog.close();
  for (const node of all("[data-live]")) patch(node);
  showMessage(byId("trouble"), "");
  byId("sign-in").hidden = value;
  byId("dashboard").hidden = byId("sign-out").hidden = byId("sections").hidden = !value;
  showMessage(byId("sign-in-error"), reason);
  shown = { takesFocus };
  if (value) {
    followAddress();
  } else {
    newest++;
    forgetKey();
    byId("admin-key").focus();
  }
}

byId("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("admin-key").value.trim();
  try {
    const me = await call("GET", "admin/api/me", key);
    saveKey(key);
    byId("admin-key").value = "";
    setSignedIn(me);
  } catch (error) {
    showMessage(byId("sign-in-error"), error.code === "invalid_admin_key" ? "This is not the admin key." : error.message);
  }
});
byId("sign-out").addEventListener("click", async () => {
  try {
    if (!savedKey()) await call("POST", "account/api/sign-out");
    tabs.postMessage("");
    setSignedIn(null);
  } catch (error) {
    showMessage(byId("trouble"), `You are still signed in. ${error.message}`);
  }
});
addEventListener("signed-out", () => {
  if (isSignedIn) setSignedIn(null, savedKey() ? "The admin key has changed. Enter the new one." : "Please sign in again.");
});
addEventListener("hashchange", () => isSignedIn && followAddress());
addEventListener("refresh", load);
document.addEventListener("visibilitychange", () => !document.hidden && SECTIONS[shown.name]?.everyMs && load());
handleActions(Object.assign({ refresh: load }, ...Object.values(SECTIONS).map((section) => section.actions)));

// The cookie is every tab's, so somebody else may have signed in since this one last looked.
async function checkWho() {
  const me = isSignedIn && (await admin("GET", "me").catch(() => null));
  if (me && isSignedIn && (me.id !== actor.id || String(me.groups) !== String(actor.groups))) setSignedIn(me);
}
const tabs = new BroadcastChannel("llm-server:sign-in");
tabs.addEventListener("message", checkWho);
addEventListener("focus", checkWho);

const signOn = await call("GET", "account/api/sign-on").catch(() => ({}));
if (signOn.enabled) Object.assign(byId("sign-on"), { href: "account/sign-in?next=admin", hidden: false });
try {
  setSignedIn(savedKey() || signOn.enabled ? await call("GET", "admin/api/me", savedKey()) : null);
  tabs.postMessage("");
} catch (error) {
  setSignedIn(null, error.status !== 401 ? error.message : savedKey() ? "The admin key has changed. Enter the new one." : "");
}
