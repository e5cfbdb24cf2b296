// The request history: finding a request, and saying where its time went.

import { byId, el, patch, pill } from "../dom.js";
import { clock, duration, moment, money, plural, rate, sum, whole } from "../format.js";
import { button } from "./actions.js";
import { addressWith, queryOf } from "./address.js";
import { below, clientCell, sentence } from "./cells.js";
import { buttons, openDialog } from "./dialogs.js";
import { chip, rowsTable } from "./listing.js";
import { admin } from "./calls.js";
import { advice, awaited, byReason, listed, ranked } from "./waits.js";

const WHILE_EMPTY_MS = 3000; // otherwise the rows stay still, to be read
const COSTLY_SEARCH_MS = 500; // one that takes longer is not repeated unasked
const LINKED_FILTERS = ["id", "client", "user", "key", "group", "model", "backend", "code", "address", "batch"];
const OUTCOMES = { ok: ["Served", "good"], error: ["Failed", "bad"], refused: ["Refused", "warn"], cancelled: ["Cancelled", ""] };
const REASONS = {
  ok: "Finished",
  paused: "Paused for another request",
  client_left: "The client hung up",
  cancelled: "Stopped on request",
  slow_client: "The client was too slow",
  insufficient_quota: "Quota used up",
  rate_limit_exceeded: "Too many requests a minute",
  queue_limit_exceeded: "Too many of its own waiting",
  queue_timeout: "Waited too long",
  invalid_api_key: "No valid key",
  invalid_value: "A bad field",
  invalid_json: "Not valid JSON",
  context_length_exceeded: "Prompt too long",
  request_lost: "Sent again by the proxy",
  backend_error: "The engine answered with an error",
};

const reason = (code) => (Object.hasOwn(REASONS, code) ? REASONS[code] : sentence(code || "error"));
const who = ({ client, user }) => clientCell({ client, name: user });

let shown = [];

function waitCell({ timeline, waited_seconds, waits }) {
  const [chief] = ranked(waits)[0] ?? [];
  return timeline.length ? [duration(waited_seconds), below(chief && `for ${awaited(chief)}`)] : "–";
}

const COLUMNS = [
  {
    title: "Who",
    style: "name",
    cell: (request) => [who(request), request.user && below(request.key && `key ${request.key}`)],
  },
  { title: "Ended", style: "nowrap", cell: (request) => moment(request.time + request.seconds, true) },
  { title: "Model", style: "name", cell: (request) => request.model ?? "–" },
  {
    title: "Outcome",
    cell: ({ outcome, code, attempts, pauses }) => [
      pill(...OUTCOMES[outcome]),
      below(outcome !== "ok" && reason(code), attempts > 1 && plural(attempts, "attempt"), pauses && plural(pauses, "pause")),
    ],
  },
  { title: "Waited", style: "number", cell: waitCell },
  { title: "In all", style: "number", cell: (request) => (request.timeline.length ? duration(request.seconds) : "–") },
  { title: "Tokens in, out", style: "number", cell: (request) => `${whole(request.prompt_tokens)} → ${whole(request.generated_tokens)}` },
  { style: "actions beside", cell: ({ id }) => button("Details", `Details of request ${id}`, { action: "explain", id }) },
];

function show({ requests, next, period }, params) {
  shown = requests;
  const nameFor = (filter) => (filter === "user" && requests[0]?.user_id === params.user ? requests[0].user : params[filter]);
  const nothing = !Object.keys(params).length ? "No request has ended lately." : next ? "No match so far: choose Older to search on." : "No recent request matches.";
  patch(
    byId("request-list"),
    LINKED_FILTERS.filter((filter) => params[filter]).map((filter) => chip(filter, `${sentence(filter)} ${nameFor(filter)}`)),
    period && el("p", { class: "note" }, `Open at some time between ${moment(period[0])} and ${period[1] - period[0] < 3600 ? clock(period[1]) : moment(period[1])}.`),
    requests.length
      ? rowsTable(requests, (request) => request.id, COLUMNS)
      : el("p", { class: "empty" }, `${nothing} Those that are still open are on the `, el("a", { href: "#overview" }, "overview"), "."),
    el(
      "footer",
      null,
      params.before && el("a", { href: addressWith({ before: "" }) }, "Newest"),
      next && el("a", { class: "push", href: addressWith({ before: next }) }, "Older"),
    ),
  );
}

// Names what took the time.
function summary(request) {
  const { outcome, code, seconds, waited_seconds, waits, pauses, timeline } = request;
  const ending = outcome === "ok" ? "" : `${reason(code)} (${request.status}). `;
  if (!timeline.some((attempt) => attempt.backend)) {
    return ending + (ranked(waits).length ? `It waited ${byReason(waits)}, and never ran.` : "It never got a slot.");
  }
  const failed = timeline.slice(0, -1).filter((attempt) => attempt.backend && attempt.ending !== "paused");
  const lost = sum(failed, (attempt) => attempt.ran_seconds);
  const spent = listed([
    ...ranked(waits).map(([why, waited]) => `${duration(waited)} waiting for ${awaited(why)}`),
    failed.length && `${duration(lost)} on ${plural(failed.length, "attempt")} that failed`,
    `${duration(Math.max(0, seconds - waited_seconds - lost))} on the backend`,
  ]);
  return `${ending}Of ${duration(seconds)}, it spent ${spent}.${pauses ? ` It had ${plural(pauses, "pause")}.` : ""}`;
}

function chiefCause({ waits, seconds, code }) {
  const [why, waited] = ranked(waits)[0] ?? [];
  return waited > seconds / 4 && code !== "model_load_failed" && el("p", { class: "note" }, advice(why));
}

// The time since its first token that it spent on a backend, so that a pause does not count against the engine.
function writingSeconds({ timeline, seconds, waited_seconds, first_token_seconds }) {
  let [start, waitedBefore] = [0, 0];
  for (const attempt of timeline) {
    if (start < first_token_seconds) waitedBefore += attempt.waited_seconds;
    start += attempt.waited_seconds + attempt.ran_seconds;
  }
  return seconds - first_token_seconds - (waited_seconds - waitedBefore);
}

function timelineView({ timeline, seconds, attempts, pauses }) {
  let start = 0;
  const stretch = (length, style) => {
    const [x, width] = [start, length].map((value) => (100 * value) / (seconds || 1));
    start += length;
    return el("rect", { class: style, x: Math.min(x, 99.5), width: length && Math.max(0.5, width), height: 1 });
  };
  const step = ({ backend, waited_seconds, ran_seconds, ending, status, waits }) =>
    el(
      "li",
      null,
      el(
        "svg",
        { class: "bar", viewBox: "0 0 100 1", preserveAspectRatio: "none", "aria-hidden": true },
        stretch(waited_seconds, "waiting"),
        stretch(ran_seconds, status >= 500 ? "bad" : ""),
      ),
      el("p", { class: "name" }, `Waited ${byReason(waits) || duration(waited_seconds)}`, backend && `, then ran ${duration(ran_seconds)} on ${backend}`, "."),
      el("p", { class: "note" }, reason(ending), status >= 400 && ` (${status})`),
    );
  const unlisted = attempts + pauses - timeline.length;
  return timeline.length > 0 && [
    el("ol", { class: "timeline" }, timeline.map(step)),
    unlisted > 0 && el("p", { class: "note" }, `${plural(unlisted, "step")} before the last ${unlisted > 1 ? "are" : "is"} not listed.`),
  ];
}

function facts(request) {
  const { prompt_tokens, cached_tokens, generated_tokens, first_token_seconds } = request;
  const writing = first_token_seconds != null && writingSeconds(request);
  const entries = [
    ["Arrived", moment(request.time, true)],
    ["Person", request.user && [request.user, request.email !== request.user && request.email && ` <${request.email}>`]],
    ["Key", request.key],
    ["Group", request.group],
    ["Address", request.address],
    ["Model", request.model],
    ["Batch", request.batch],
    ["Priority", !request.batch && String(request.priority)],
    ["First token", first_token_seconds != null && `after ${duration(first_token_seconds)}`],
    ["Prompt", prompt_tokens && `${plural(prompt_tokens, "token")}, ${request.is_cached_estimated ? "about " : ""}${whole(cached_tokens)} of them cached`],
    ["Engine time", request.engine_seconds && duration(request.engine_seconds)],
    ["Cost", request.cost && money(request.cost)],
    ["Reply", generated_tokens && [plural(generated_tokens, "token"), request.estimated && " (estimated)", writing > 0.5 && `, ${rate(generated_tokens / writing)} a second`]],
    ["Id", el("code", null, request.id)],
    ["Client's id", request.client_request_id && el("code", null, request.client_request_id)],
  ];
  const entry = ([term, value]) => [el("dt", null, term), el("dd", { class: "name" }, value)];
  return el("dl", { class: "facts" }, entries.filter(([, value]) => value).map(entry));
}

function explain({ id }) {
  const request = shown.find((each) => each.id === id);
  const content = [el("p", null, summary(request)), chiefCause(request), timelineView(request), facts(request), buttons(el("button", { "data-close": "" }, "Close"))];
  openDialog(`${OUTCOMES[request.outcome][0]} request`, content, { style: "wide" });
}

export default {
  async load(params) {
    const began = Date.now();
    const found = await admin("GET", `requests${queryOf({ ...params, utc_offset: String(-new Date().getTimezoneOffset()) })}`);
    return { ...found, isCostly: Date.now() - began > COSTLY_SEARCH_MS };
  },
  show,
  actions: { explain },
  everyMs: ({ requests, isCostly }) => !requests.length && !isCostly && WHILE_EMPTY_MS,
};
