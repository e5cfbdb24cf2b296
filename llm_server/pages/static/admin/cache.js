// What an engine's KV cache holds, by person and session.

import { el, table } from "../dom.js";
import { duration, plural, short, sum, whole } from "../format.js";
import { bar, clientCell } from "./cells.js";

const STATES = { running: "running", held: "held for its next turn", idle: "idle" };

const tokensOf = (sessions) => sum(sessions, (session) => session.tokens);
const describe = ({ tokens, state }) => `${short(tokens)} ${STATES[state]}`;

export function cacheView({ tokens, reach, hit_rate, reread_seconds, sessions }) {
  const inUse = sessions.filter((session) => session.state !== "idle");
  const facts = [
    `Cache: ${plural(inUse.length, "session")} in ${short(tokensOf(inUse))} of ${short(tokens)} tokens`,
    reach !== tokens && `it keeps about ${short(reach)}`,
    hit_rate != null && `${whole(100 * hit_rate)}% of prompts found`,
    reread_seconds > 0 && `${duration(reread_seconds)} lost to reading again`,
  ];
  const people = [...Map.groupBy(sessions, (session) => session.user_id ?? session.client)];
  const columns = [
    ["Person", "name", ([, own]) => clientCell(own[0])],
    ["Tokens", "number", ([, own]) => [short(tokensOf(own)), bar(tokensOf(own) / reach)]],
    ["Sessions", "", ([, own]) => own.map(describe).join(", ")],
  ];
  people.sort(([, a], [, b]) => tokensOf(b) - tokensOf(a));
  const rows = table(people, ([person]) => person, columns, "No long sessions just now.");
  return el("details", { class: "cache" }, el("summary", null, facts.filter(Boolean).join(" · ")), rows);
}
