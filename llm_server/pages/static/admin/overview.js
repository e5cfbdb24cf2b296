// The overview: what the cluster is doing now, and what it did in the last hour.

import { byId, el, figure, patch, pill, table } from "../dom.js";
import { plural, rate, roughly, sum, wait, whole } from "../format.js";
import { button, toast } from "./actions.js";
import { loadActivity, showActivity } from "./activity.js";
import { backendActions, backendList, cancelButton } from "./backends.js";
import { below, clientCell, clientName, requestsOf } from "./cells.js";
import { confirm } from "./dialogs.js";
import { admin, change } from "./calls.js";
import { awaited, byReason, ranked } from "./waits.js";

const LIVE_MS = 1500;
const BANS_MS = 10_000;
const OUTCOME_TRIES = 12;
const OUTCOME_PAUSE_MS = 300;

let state;
let bans = { list: [], staleAt: 0 };

async function load(params) {
  // Bans are in the records' Redis, which can be away while the queue's is not.
  if (Date.now() > bans.staleAt) {
    bans.staleAt = Date.now() + BANS_MS;
    admin("GET", "bans").then((answer) => (bans.list = answer.bans), () => {});
  }
  return Promise.all([admin("GET", "overview"), loadActivity(params)]);
}
addEventListener("refresh", () => (bans.staleAt = 0));

function show([latest, activity], params) {
  state = latest;
  const { waiting, requests } = state.queue;
  const problem = (subject) => (text) => el("p", { class: "banner" }, el("strong", null, `${subject}: `), text);
  patch(byId("processes"), `${plural(state.fronts, "front")} · ${plural(state.daemons, "daemon")}`);
  patch(byId("problems"), state.config_problems.map(problem("Config")), state.records_problems.map(problem("Records")));
  patch(byId("figures"), figures(state));
  showActivity(activity, state.minutes, params);
  patch(byId("backends"), backendList(state));
  patch(byId("queue"), queue(requests));
  patch(
    byId("queue-note"),
    waiting > requests.length && `Showing ${whole(requests.length)} of ${whole(waiting)}. `,
    new Set(requests.map((request) => request.model)).size > 1 && "Each model has its own line.",
  );
  patch(byId("waited"), waited(state.minutes));
  patch(byId("clients"), clients(state.top_clients));
}

function figures({ backends, queue, models, minutes, tokens_per_second }) {
  const up = backends.filter((backend) => backend.state === "up");
  const slots = sum(backends, (backend) => (backend.state === "up" ? backend.slots : backend.busy));
  const busy = sum(backends, (backend) => backend.busy);
  const ended = (result) => sum(minutes, (minute) => minute.requests[result]);
  const resting = backends.filter(({ state }) => ["stopped", "asleep", "loading", "stopping"].includes(state)).length;
  const health = `${up.length} of ${plural(backends.length, "backend")} up${resting ? `, ${resting} on demand` : ""}`;
  const listOf = (outcome, word) => el(ended(outcome) ? "a" : "span", { href: `#requests?outcome=${outcome}` }, `${whole(ended(outcome))} ${word}`);
  const failures = [listOf("error", "failed"), ", ", listOf("refused", "refused")];
  const isForSlots = ranked(queue.reasons).every(([reason]) => reason === "slot");
  return [
    figure("Slots in use", [whole(busy), el("small", null, ` / ${whole(slots)}`)], health),
    figure("In line", whole(queue.waiting), [waitNote(models, backends), below(!isForSlots && `Waiting: ${byReason(queue.reasons, whole)}`)]),
    figure("Tokens per second", rate(tokens_per_second), "over the last minute"),
    figure("Requests, last hour", whole(sum(["ok", "cancelled", "refused", "error"], ended)), failures),
  ];
}

function waitNote(models, backends) {
  const unserved = models.filter((model) => model.estimated_wait == null);
  const longest = Math.max(0, ...models.map((model) => model.estimated_wait ?? 0));
  const trouble = (text) => el("span", { class: "bad name" }, text);
  if (unserved.length === 1 && unserved[0].away) return trouble(`the workers of ${unserved[0].name} are away`);
  if (unserved.length === models.length) return trouble("no backend is available");
  if (unserved.length === 1) return trouble(`${unserved[0].name} has no backend`);
  if (unserved.length) return trouble(`${unserved.length} models have no backend`);
  const isReadyOn = (name) => ({ state, models, on_demand }) =>
    state === "up" && models.includes(name) && !on_demand.some((part) => part.model === name && part.state !== "ready");
  const unloaded = models.filter(({ name }) => !backends.some(isReadyOn(name))).length;
  if (longest) return `up to about ${wait(longest)} for a new request`;
  return unloaded ? `${plural(unloaded, "model")} would have to load first` : "a new request starts at once";
}

function waited(minutes) {
  const totals = {};
  for (const [reason, seconds] of minutes.flatMap((minute) => Object.entries(minute.waits))) totals[reason] = (totals[reason] ?? 0) + seconds;
  return ranked(totals).length > 0 && `Together, the requests of the last hour waited ${byReason(totals)}.`;
}

const queue = (requests) =>
  table(requests, (request) => request.id, [
    ["Place", "", (request) => whole(request.position)],
    ["Client", "name", (request) => [clientCell(request), request.paused && [" ", pill("Paused", "warn")], el("small", { class: "below narrow-only" }, request.model)]],
    ["Model", "name wide-only", (request) => request.model],
    ["Priority", "number wide-only", (request) => (request.background ? "batch" : request.priority)],
    ["Waited", "number", (request) => [roughly(request.seconds), below(`for ${awaited(request.reason)}`)]],
    ["", "number", (request) => cancelButton("Cancel", request)],
  ], "Nobody is waiting.");

function clients(totals) {
  const banButton = ({ client, name }) =>
    bans.list.some((ban) => ban.client === client)
      ? pill("Banned", "bad")
      : button("Ban", `Ban ${clientName({ client, name })}`, { action: "ban", client, name });
  return table(totals, (total) => total.client, [
    ["Client", "name", (total) => el("a", { href: requestsOf(total.client) }, clientCell(total))],
    ["Requests", "number", (total) => whole(total.requests)],
    ["Tokens", "number", (total) => whole(total.tokens)],
    ["", "number", banButton],
  ], "No requests in the last hour.");
}

// Only the front that owns a request knows whether it was still open. The history has its answer in a moment.
async function reportCancel(id, since) {
  for (let tries = 0; tries < OUTCOME_TRIES; tries++) {
    const { requests } = await admin("GET", `requests?id=${id}&limit=1&since=${since}`).catch(() => ({ requests: [] }));
    if (requests.length) return requests[0].code === "cancelled" ? "The request is cancelled." : "The request had already ended.";
    await new Promise((resolve) => setTimeout(resolve, OUTCOME_PAUSE_MS));
  }
  return "Its front has been told to cancel the request, and has not confirmed that.";
}

const actions = {
  ...backendActions(() => state),
  cancel({ id, client, name }) {
    const lastSeen = Math.floor(state.time) - 60;
    confirm(`Cancel the request of ${clientName({ client, name })}?`, "Its client gets an error.", "Cancel request", async () => {
      await change("POST", `requests/${id}/cancel`);
      toast(await reportCancel(id, lastSeen));
    });
  },
};

export default { load, show, actions, everyMs: () => LIVE_MS };
