// A person's own page: their keys, their usage and what is left.

import { call } from "../../static/api.js";
import { byId, copyOnClick, el, figure, patch, pill, showMessage, table } from "../../static/dom.js";
import { countedOf, duration, money, sum, whole } from "../../static/format.js";

const PROBLEMS = new Map([
  ["stale", "That sign-in took too long, or began in another browser. Sign in again."],
  ["declined", "The sign-in was cancelled."],
  ["provider", "The sign-in service could not confirm who you are. Try again; the server's log has the cause."],
  ["no_headers", "The reverse proxy did not say who you are. Use this server's usual address, or tell the admin."],
  ["groups_withheld", "You are in too many groups for the sign-in service to list them, so this server cannot tell what you may use. Tell the admin. Your keys are unchanged."],
  ["not_allowed", "Your account may not use this server. Ask the admin for access."],
  ["banned", "The admin has banned you from this server."],
  ["records", "The server cannot save your sign-in just now. Try again shortly."],
]);
const STATUSES = {
  active: ["Active", "good"],
  over_quota: ["Over quota", "warn"],
  expired: ["Expired", "warn"],
  lapsed: ["Lapsed", "warn"],
  banned: ["Banned", "bad"],
  no_group: ["Ask the admin", "bad"],
};
const KEY_ACTIONS = {
  Rotate: [
    "It gets a new secret, and keeps its usage. The old secret stops working at once.",
    async (query) => showSecret((await call("POST", `account/api/keys/rotate?${query}`)).key),
  ],
  Revoke: ["Programs that use this key stop working at once. This cannot be undone.", (query) => call("DELETE", `account/api/keys?${query}`)],
};
const DAY = new Intl.DateTimeFormat("en", { day: "numeric", month: "short", year: "numeric", timeZone: "UTC" });
const NEAR_DAY = new Intl.DateTimeFormat("en", { day: "numeric", month: "short", timeZone: "UTC" });
const DAY_MS = 86_400_000;

const day = (text) => DAY.format(new Date(text));
const nearDay = (text) => NEAR_DAY.format(new Date(text));

const tabs = new BroadcastChannel("llm-server:sign-in"); // the cookie is every tab's
let whose; // the id of the person on show
let newest = 0;

// `problem` stays up if all goes well. Any other banner is of the past.
async function load(problem = "") {
  const ticket = ++newest;
  const [me, error] = await call("GET", "account/api/me").then((value) => [value], (reason) => [null, reason]);
  if (ticket !== newest) return;
  const [isBanned, isSignedOut] = [error?.code === "banned", error?.status === 401];
  showMessage(byId("problem"), error && !isSignedOut ? error.message : problem);
  showMessage(byId("keys-problem"), "");
  if (error && !isBanned && !isSignedOut) return;
  if (me?.id !== whose) {
    forgetSecret();
    byId("confirm").close("");
    byId("add").reset();
    tabs.postMessage("");
  }
  whose = me?.id;
  byId("signed-out").hidden = !isSignedOut;
  byId("sign-out").hidden = isSignedOut;
  byId("signed-in").hidden = !me;
  byId("admin").hidden = !me?.admin;
  if (!me) return;
  const email = me.email !== me.name && el("span", { class: "note name" }, me.email);
  patch(byId("who"), el("h2", { class: "name" }, me.name), email, me.group && pill(me.group));
  patch(byId("figures"), allowance(me, "day", "today"), allowance(me, "month", "this month"));
  patch(byId("per-model"), Object.keys(me.per_model).length > 0 && perModel(me.per_model));
  showKeys(me);
  showUsage(me);
}

function allowance(me, period, when) {
  const { tokens, limit, remaining, cost, budget, budget_remaining } = me[period];
  const again = (field, ownRest) => {
    const left = me[period][field];
    if (left == null) return "";
    if (me.limited_by_keys.includes(`${period}.${field}`)) return "By your keys' own limits";
    if (period === "day" && left === me.month[field] && !(left >= ownRest)) return `The month's rest, until ${nearDay(me.month.resets)}`;
    return left >= ownRest ? `Starts again ${nearDay(me[period].resets)}` : "Shared with your group";
  };
  const ownBudget = budget == null ? Infinity : budget - cost - 1e-9;
  return [
    figure(`Used ${when}`, whole(tokens), limit ? `of ${whole(limit)} tokens` : "tokens"),
    figure(`Left ${when}`, remaining == null ? "No limit" : whole(remaining), again("remaining", (limit ?? Infinity) - tokens)),
    (cost > 0 || budget_remaining != null) && figure(`Cost ${when}`, money(cost), budget == null ? "" : `of ${money(budget)}`),
    budget_remaining != null && figure(`Budget left ${when}`, money(budget_remaining), again("budget_remaining", ownBudget)),
  ];
}

function rest({ remaining, budget_remaining }, otherwise = "No limit") {
  const parts = [remaining != null && `${whole(remaining)} tokens`, budget_remaining != null && `budget ${money(budget_remaining)}`];
  return parts.filter(Boolean).join(", ") || otherwise;
}

function perModel(byGlob) {
  const columns = [
    ["Limits for", "name", ([glob]) => glob],
    ["Left today", "number", ([, left]) => rest(left.day, "As above")],
    ["Left this month", "number", ([, left]) => rest(left.month, "As above")],
  ];
  return el("section", { class: "card", "aria-label": "Limits for some models" }, table(Object.entries(byGlob), ([glob]) => glob, columns));
}

function showKeys(me) {
  const why = me.last_day === me.lapses_after ? "; each sign-in moves that on" : ", your group's last day";
  patch(byId("keys-note"), me.no_new_keys ?? `${me.keys.length} of ${me.max_keys}. They work until ${day(me.last_day)}${why}.`);
  byId("add").hidden = me.keys.length >= me.max_keys || me.no_new_keys != null;
  const buttonsOf = ({ label }) =>
    Object.keys(KEY_ACTIONS).map((verb) =>
      el("button", { class: "small", type: "button", "data-verb": verb, "data-label": label, "aria-label": `${verb} ${label}` }, verb),
    );
  const columns = [
    ["Name", "name", (key) => key.label],
    ["Ends in", "wide-only", (key) => el("code", null, key.hint)],
    ["Status", "", (key) => pill(...STATUSES[key.status])],
    ...(me.keys.some((key) => key.last_day !== me.last_day) ? [["Last day", "", (key) => day(key.last_day)]] : []),
    ...(me.keys.some((key) => rest(key.day) !== rest(me.day)) ? [["Left today", "number", (key) => rest(key.day)]] : []),
    ["Models", "name wide-only", (key) => key.models?.join(", ") ?? "All"],
    ["Made", "wide-only", (key) => day(key.created)],
    ["This month", "number wide-only", (key) => whole(key.tokens_this_month)],
    ["", "number buttons", buttonsOf],
  ];
  patch(byId("keys"), table(me.keys, (key) => key.name, columns, "You have no keys yet."));
}

function showUsage({ usage, since, until }) {
  const models = [...new Set(usage.map((row) => row.model))].map((model) => {
    const rows = usage.filter((row) => row.model === model);
    const fields = ["requests", "cached_tokens", "estimated_cached_tokens", "engine_seconds", "cost"];
    return { model, tokens: sum(rows, countedOf), ...Object.fromEntries(fields.map((field) => [field, sum(rows, (row) => row[field])])) };
  });
  const columns = [
    ["Model", "name", (row) => row.model],
    ["Requests", "number", (row) => whole(row.requests)],
    ["Tokens", "number", (row) => whole(row.tokens)],
    ["Cached", "number wide-only", (row) => (row.estimated_cached_tokens ? "about " : "") + whole(row.cached_tokens)],
    ["Engine time", "number wide-only", (row) => duration(row.engine_seconds)],
    ...(models.some((row) => row.cost) ? [["Cost", "number", (row) => money(row.cost)]] : []),
  ];
  models.sort((one, other) => other.tokens - one.tokens);
  const byModel = table(models, (row) => row.model, columns, "You have made no requests yet.");
  patch(byId("usage"), usage.length > 0 && chart(usage, since, until), byModel);
}

function chart(usage, since, until) {
  const totals = Array((new Date(until) - new Date(since)) / DAY_MS + 1).fill(0);
  for (const row of usage) totals[(new Date(row.day) - new Date(since)) / DAY_MS] += countedOf(row);
  const most = Math.max(...totals);
  const bars = totals.map((tokens, index) => {
    const height = tokens && Math.max(2, (100 * tokens) / most);
    return el("rect", { x: index * 10 + 1, y: 100 - height, width: 8, height });
  });
  const frame = { viewBox: `0 0 ${totals.length * 10} 100`, preserveAspectRatio: "none", role: "img", "aria-label": "Tokens by day" };
  const captions = [nearDay(since), `Busiest day: ${whole(most)} tokens`, "Today"].map((text) => el("span", null, text));
  return el("figure", { class: "days" }, el("svg", frame, bars), el("figcaption", { class: "note" }, captions));
}

function showSecret(key) {
  const address = new URL("v1", location.href).href;
  patch(byId("secret"), key);
  patch(byId("address"), address);
  patch(byId("example"), `curl ${address}/models \\\n  -H "Authorization: Bearer ${key}"`);
  byId("made").hidden = false;
  byId("copy").focus();
}

function forgetSecret() {
  byId("made").hidden = true;
  patch(byId("secret"));
  patch(byId("example"));
}

async function change(button, action, banner = byId("keys-problem")) {
  button.disabled = true;
  const error = await action().then(() => null, (reason) => reason);
  await load();
  if (error) showMessage(banner, error.message);
  button.disabled = false;
  if (byId("made").hidden) [button, byId("keys-title"), byId("sign-in")].find((node) => node.checkVisibility())?.focus();
}

function isSecretOnShow() {
  if (!byId("made").hidden) showMessage(byId("keys-problem"), "Copy the key above first, and say that you have.");
  return !byId("made").hidden;
}

byId("add").addEventListener("submit", (event) => {
  event.preventDefault();
  if (isSecretOnShow()) return;
  change(byId("make"), async () => {
    showSecret((await call("POST", "account/api/keys", null, { label: byId("label").value })).key);
    byId("add").reset();
  });
});

byId("keys").addEventListener("click", ({ target }) => {
  const { verb, label } = target.dataset;
  if (!verb || (verb === "Rotate" && isSecretOnShow())) return;
  const [dialog, [warning, act]] = [byId("confirm"), KEY_ACTIONS[verb]];
  patch(byId("confirm-title"), `${verb} “${label}”?`);
  patch(byId("confirm-text"), warning);
  patch(byId("confirm-yes"), `${verb} key`);
  dialog.returnValue = "";
  dialog.onclose = () => dialog.returnValue === "yes" && change(target, () => act(new URLSearchParams({ label })));
  dialog.showModal();
});

byId("done").addEventListener("click", () => {
  forgetSecret();
  showMessage(byId("keys-problem"), "");
  byId("keys-title").focus();
});
byId("sign-out").addEventListener("click", ({ target }) => change(target, () => call("POST", "account/api/sign-out"), byId("problem")));
copyOnClick(byId("copy"), byId("secret"));
document.addEventListener("visibilitychange", () => document.hidden || load());
tabs.addEventListener("message", () => load());

load(PROBLEMS.get(new URLSearchParams(location.search).get("problem")));
history.replaceState(null, "", location.pathname);
