// The backends on the overview: their states and slots, and draining, loading and unloading them.

import { el } from "../dom.js";
import { moment, plural, roughly, whole } from "../format.js";
import { button, toast } from "./actions.js";
import { cacheView } from "./cache.js";
import { clientCell, clientName, statePill } from "./cells.js";
import { confirm } from "./dialogs.js";
import { change } from "./calls.js";

const TILE_STEP = 12; // a backend with many slots shows this many tiles at a time, and one for the idle rest
const OLD_ERROR_SECONDS = 3600; // for so long a working backend shows its last error
const OUT_OF_SERVICE = ["down", "failed", "draining", "drained", "leaving", "away"];
const LOAD_BUTTONS = { stopped: ["Load", "load"], asleep: ["Load", "load"], loading: ["Stop", "stop"], ready: ["Unload", "unload"] };

const seats = new Map(); // which tile each request has, so that a tile never moves under the pointer

export const cancelButton = (text, { id, client, name }) =>
  button(text, `Cancel the request of ${clientName({ client, name })}`, { action: "cancel", id, client, name });

export function backendList({ backends, queue, time }) {
  const advice = "None yet. Add one under cluster in the config, and check that a daemon is running. Or let one join with a token.";
  if (!backends.length) return el("p", { class: "empty" }, advice);
  return backends.toSorted((a, b) => a.name.localeCompare(b.name, undefined, { numeric: true })).map((backend) => {
    seats.set(backend.id, seat(backend, seats.get(backend.id) ?? []));
    return backendView(backend, seats.get(backend.id), queue.requests, time);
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

// What each free slot is there for, the last first. One that is free while people wait is being kept from them.
function purposes({ slots, busy, reserved, overflow_after, models }, waiting) {
  const isWanted = waiting.some(({ reason, model }) => ["slot", "paused"].includes(reason) && models.includes(model));
  if (overflow_after != null) return isWanted ? Array(Math.max(0, slots - busy)).fill(`For waits over ${roughly(overflow_after)}`) : [];
  if (reserved) return Array(reserved).fill("Reserved for newcomers");
  return isWanted && slots - busy === 1 ? ["Spare, kept for a newcomer"] : [];
}

function backendView(backend, seated, waiting, now) {
  const { id, name, url, state, slots } = backend;
  const usage = `${backend.busy} of ${plural(slots, "slot")}${backend.slots_guessed ? ` (a guess: set ${backend.joined ? "--slots" : "concurrent_gens"})` : ""}`;
  const facts = [name !== url && url, backend.joined && "joined", backend.engine, backend.models.join(", "), slots && state !== "away" && usage].filter(Boolean).join(" · ");
  const [text, action] = backend.drained ? ["Resume", "resume"] : ["Drain", "drain"];
  const tiles = state === "up" ? seated : seated.filter(Boolean);
  const unshown = state === "up" ? slots - seated.length : 0;
  const kept = purposes(backend, waiting);
  let idleAfter = slots - backend.requests.length;
  return el(
    "div",
    { class: "backend", "data-key": id },
    el(
      "div",
      { class: "heading" },
      el("div", { class: "about" }, el("h3", { class: "name" }, name), statePill(state), el("small", { class: "name" }, facts)),
      state !== "leaving" && button(text, `${text} ${name}`, { action, id, name }, "small push"),
    ),
    lastError(backend, now),
    backend.on_demand.map((part) => onDemandView(backend, part)),
    backend.cache && cacheView(backend.cache),
    el(
      "ul",
      { class: "slots", "aria-label": "Slots" },
      tiles.map((request) => (request ? slotView(request) : freeSlotView(kept[--idleAfter]))),
      unshown > 0 && el("li", { class: "slot idle" }, `${whole(unshown)} more ${kept.length ? "free" : "idle"}`),
    ),
  );
}

function lastError({ state, last_error, last_error_at }, now) {
  if (!last_error) return null;
  if (state === "down") return el("p", { class: "banner bad" }, last_error);
  if (!last_error_at || now - last_error_at > OLD_ERROR_SECONDS) return null;
  return el("p", { class: "note name old-error" }, `An earlier error, at ${moment(last_error_at)}: ${last_error}`);
}

function loadNote({ state, loading_for, load_seconds, error, retry_in }, { requests, drained }) {
  const usual = load_seconds && roughly(load_seconds);
  if (state === "loading") {
    const expectation = loading_for > load_seconds + 1 ? `longer than the ${usual} that it took last time` : `it took ${usual} last time`;
    return [`loading for ${roughly(loading_for ?? 0)}`, usual && expectation];
  }
  if (state === "stopping") return [requests.length && "it unloads once its replies have ended"];
  if (retry_in) return [`its requests are refused for ${roughly(retry_in)}, and the next one after that starts it again`];
  return [usual && `loads in about ${usual}`, error && !drained && "the next request starts it again"];
}

// An engine that is started on demand, or one model of an engine that swaps them.
function onDemandView(backend, part) {
  const [{ id, name, drained }, { model, state, error, last_lines }] = [backend, part];
  const [text, action] = LOAD_BUTTONS[state] ?? [];
  const notes = loadNote(part, backend);
  return el(
    "div",
    { class: "on-demand", "data-key": model ?? "" },
    el(
      "p",
      null,
      model && [el("span", { class: "name" }, model), statePill(state)],
      el("small", null, [!model && "Starts on demand", ...notes].filter(Boolean).join(" · ")),
      action && !(drained && action === "load") && button(text, `${text} ${model ?? name}`, { action, id, name, model }, "small"),
    ),
    error && el("p", { class: "banner bad" }, `It is not loaded: ${error}.`),
    last_lines.length > 0 &&
      el("details", null, el("summary", null, "Its last lines"), el("div", { class: "output", tabindex: 0 }, el("pre", null, last_lines.join("\n")))),
  );
}

const freeSlotView = (purpose) => el("li", { class: `slot idle ${purpose ? "kept" : ""}` }, purpose ?? "Idle");

function slotView(request) {
  const { id, model, seconds, background } = request;
  return el(
    "li",
    { class: "slot", "data-key": id },
    el(
      "div",
      { title: `${clientName(request)}\n${model}\nRequest ${id}` },
      el("strong", null, clientCell(request)),
      el("small", null, background && "batch · ", `${roughly(seconds)} · ${model}`),
    ),
    cancelButton("×", request),
  );
}

// The models that only this backend is there to serve.
function modelsOnlyOn(id, backends) {
  const others = backends.filter((backend) => backend.id !== id && !OUT_OF_SERVICE.includes(backend.state));
  const own = backends.find((backend) => backend.id === id && !OUT_OF_SERVICE.includes(backend.state));
  return own?.models.filter((model) => !others.some((backend) => backend.models.includes(model))) ?? [];
}

export function backendActions(latestState) {
  const report = (text, { saved = true }) => toast(saved ? text : `${text} The records are away, so a restart would undo this.`);
  return {
    async drain({ id, name }) {
      const drain = async () => report(`${name} finishes its requests and takes no more.`, await change("POST", `backends/${id}/drain`));
      const models = modelsOnlyOn(id, latestState().backends);
      if (!models.length) return drain();
      const consequence = `It is the last backend for ${models.join(", ")}. New requests will wait a little and then fail, unless they have a fallback.`;
      confirm(`Drain ${name}?`, consequence, "Drain anyway", drain);
    },
    async resume({ id, name }) {
      report(`${name} takes requests again.`, await change("POST", `backends/${id}/resume`));
    },
    async load({ id, name, model }) {
      await change("POST", `backends/${id}/load`, { model });
      toast(`${model ?? name} loads as soon as there is room for it.`);
    },
    async unload({ id, name, model }) {
      await change("POST", `backends/${id}/unload`, { model });
      toast(`${model ?? name} finishes its running requests and unloads. Unless it is drained, the next request loads it again.`);
    },
    async stop({ id, name, model }) {
      await change("POST", `backends/${id}/unload`, { model });
      toast(`${model ?? name} stops loading. Requests that have no other backend fail.`);
    },
  };
}
