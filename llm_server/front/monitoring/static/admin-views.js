// What the admin page shows. A button names its action and its subject in data- attributes; admin.js acts on them.

import { el, figure, pill, table } from "./dom.js";
import { plural, rate, roughly, short, wait, whole } from "./format.js";

const TILE_STEP = 12; // a backend with many slots shows this many tiles at a time, and one for the idle rest
const TONES = { up: "good", active: "good", draining: "warn", drained: "warn", leaving: "warn", down: "bad" };

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const statePill = (state) => pill(state[0].toUpperCase() + state.slice(1), TONES[state]);

export const clientName = (client) => client.replace(/^(ip|key):/, "");

// A key could be named like an address, so keys are marked.
const clientCell = (client) => [clientName(client), client.startsWith("key:") && el("small", null, " key")];

function button(text, label, data, style = "quiet") {
  const attributes = Object.fromEntries(Object.entries(data).map(([name, value]) => [`data-${name}`, value]));
  return el("button", { class: style, "aria-label": label, title: label, ...attributes }, text);
}

const cancelButton = (text, { id, client }) =>
  button(text, `Cancel the request of ${clientName(client)}`, { action: "cancel", id, client });

export function figures({ backends, queue, models, minutes, tokens_per_second }) {
  const up = backends.filter((backend) => backend.state === "up");
  const slots = sum(backends, (backend) => (backend.state === "up" ? backend.slots : backend.busy));
  const busy = sum(backends, (backend) => backend.busy);
  const longest = Math.max(0, ...models.map((model) => model.estimated_wait ?? 0));
  const ended = (result) => sum(minutes, (minute) => minute.requests[result]);
  const requests = sum(["ok", "cancelled", "refused", "error"], ended);
  const health = `${up.length} of ${plural(backends.length, "backend")} up`;
  const failures = `${whole(ended("error"))} failed, ${whole(ended("refused"))} refused`;
  const waitNote = longest ? `about ${wait(longest)} for a new request` : "a new request starts at once";
  return [
    figure("Slots in use", [whole(busy), el("small", null, ` / ${whole(slots)}`)], health),
    figure("In line", whole(queue.waiting), up.length ? waitNote : "no backend is available"),
    figure("Tokens per second", rate(tokens_per_second), "over the last minute"),
    figure("Requests, last hour", whole(requests), failures),
  ];
}

// `seats` remembers which tile each request has, so that a tile never moves under the pointer.
export function backends(list, seats) {
  const advice = "None yet. Add one under cluster in the config, and check that a daemon is running.";
  if (!list.length) return el("p", { class: "empty" }, advice);
  return list.map((backend) => {
    seats.set(backend.id, seat(backend, seats.get(backend.id) ?? []));
    return backendView(backend, seats.get(backend.id));
  });
}

function seat({ requests, slots }, before) {
  const unseated = new Map(requests.map((request) => [request.id, request]));
  const take = (id) => {
    const request = unseated.get(id);
    unseated.delete(id);
    return request;
  };
  const wanted = Math.max(before.length, Math.ceil((requests.length + 1) / TILE_STEP) * TILE_STEP - 1);
  const tiles = Math.max(requests.length, wanted + 1 >= slots ? slots : wanted);
  const kept = Array.from({ length: tiles }, (_, index) => take(before[index]?.id));
  return kept.map((request) => request ?? take(unseated.keys().next().value));
}

function backendView(backend, seated) {
  const { id, url, state, slots, last_error } = backend;
  const usage = `${backend.busy} of ${plural(slots, "slot")}${backend.slots_guessed ? " (a guess: set concurrent_gens)" : ""}`;
  const facts = [backend.engine, backend.models.join(", "), slots && usage].filter(Boolean).join(" · ");
  const [text, action] = backend.drained ? ["Resume", "resume"] : ["Drain", "drain"];
  const tiles = state === "up" ? seated : seated.filter(Boolean);
  const unshown = state === "up" ? slots - seated.length : 0;
  return el(
    "div",
    { class: "backend", "data-key": id },
    el(
      "div",
      { class: "heading" },
      el("div", { class: "about" }, el("h3", { class: "name" }, url), statePill(state), el("small", { class: "name" }, facts)),
      state !== "leaving" && button(text, `${text} ${url}`, { action, id, url }, "small push"),
    ),
    last_error && el("p", { class: state === "down" ? "banner bad" : "note name old-error" }, `Last error: ${last_error}`),
    el(
      "ul",
      { class: "slots", "aria-label": "Slots" },
      tiles.map(slotView),
      unshown > 0 && el("li", { class: "slot idle" }, `${whole(unshown)} more idle`),
    ),
  );
}

function slotView(request) {
  if (!request) return el("li", { class: "slot idle" }, "Idle");
  const { id, client, model, seconds } = request;
  return el(
    "li",
    { class: "slot", "data-key": id },
    el(
      "div",
      { title: `${client}\n${model}\nRequest ${id}` },
      el("strong", null, clientCell(client)),
      el("small", null, `${roughly(seconds)} · ${model}`),
    ),
    cancelButton("×", request),
  );
}

export const queue = (requests) =>
  table(requests, (request) => request.id, [
    ["Place", "", (request) => whole(request.position)],
    ["Client", "name", (request) => clientCell(request.client)],
    ["Model", "name wide-only", (request) => request.model],
    ["Priority", "number wide-only", (request) => request.priority],
    ["Waited", "number", (request) => roughly(request.seconds)],
    ["", "number", (request) => cancelButton("Cancel", request)],
  ], "Nobody is waiting.");

export function clients(totals, bans) {
  const banButton = ({ client }) =>
    bans.some((ban) => ban.client === client)
      ? pill("Banned", "bad")
      : button("Ban", `Ban ${clientName(client)}`, { action: "ban", client });
  return table(totals, (total) => total.client, [
    ["Client", "name", (total) => clientCell(total.client)],
    ["Requests", "number", (total) => whole(total.requests)],
    ["Tokens", "number", (total) => whole(total.tokens)],
    ["", "number", banButton],
  ], "No requests in the last hour.");
}

const inConfig = () => el("small", null, "in config");

export function keys(list) {
  const used = (tokens, quota) => [short(tokens ?? 0), quota && el("small", null, ` / ${short(quota)}`)];
  const revokeButton = ({ name, source, status }) =>
    source === "config" ? inConfig() : status !== "revoked" && button("Revoke", `Revoke ${name}`, { action: "revoke", name });
  return table(list, (key) => `${key.source} ${key.name}`, [
    ["Name", "name", (key) => [key.name, key.hint && el("small", { class: "wide-only" }, ` …${key.hint}`)]],
    ["Status", "", (key) => statePill(key.status)],
    ["Models", "name wide-only", (key) => (key.models ? key.models.join(", ") || "None" : "All")],
    ["Last day", "wide-only", (key) => key.expires ?? "–"],
    ["Priority", "number wide-only", (key) => key.priority],
    ["Tokens today", "number", (key) => used(key.tokens_today, key.tokens_per_day)],
    ["This month", "number wide-only", (key) => used(key.tokens_this_month, key.tokens_per_month)],
    ["", "number", revokeButton],
  ], "No keys yet.");
}

export function bans(list) {
  const liftButton = ({ client, source }) =>
    source === "config" ? inConfig() : button("Lift", `Lift the ban on ${clientName(client)}`, { action: "lift", client });
  return table(list, (ban) => `${ban.source} ${ban.client}`, [
    ["Client", "name", (ban) => clientCell(ban.client)],
    ["Reason", "name", (ban) => ban.reason || "–"],
    ["Since", "wide-only", (ban) => ban.created?.slice(0, 10) ?? "–"],
    ["", "number", liftButton],
  ], "Nobody is banned.");
}
