// The plan: what limits the site, and what an engine more or fewer would change.

import { byId, el, patch, table } from "../dom.js";
import { duration, moment, plural, short, sum, whole } from "../format.js";
import { bar } from "./cells.js";
import { addChart, swatch } from "./charts.js";
import { admin, change } from "./calls.js";

const RUNNING_MS = 1000;
const CAUSES = [
  ["compute", "compute", "solid"],
  ["cache", "cache", "faint"],
  ["loading", "loading", "warn"],
  ["own_limits", "own limits", "plain"],
  ["down", "down", "bad"],
];

const oClock = (hour) => `${String(hour).padStart(2, "0")}:00`;
let timeZone = "";

const drawHours = addChart(byId("plan-hours"), {
  title: "Time that a request loses",
  unit: "by hour of the day",
  power: 1,
  level: (seconds) => `${short(seconds)} s`,
  when: ({ hour }) => `From ${oClock(hour)}`,
  axis: () => [oClock(0), `${oClock(12)} ${timeZone}`, oClock(24)],
  // Each is drawn in front of those that stand on it.
  bars: ({ lost_seconds: lost }) =>
    CAUSES.map(([cause, , style], index) => [style, lost[cause] && sum(CAUSES.slice(0, index + 1), ([each]) => lost[each])]).reverse(),
  describe(hours) {
    const mean = (cause) => sum(hours, (hour) => hour.lost_seconds[cause] * hour.requests) / sum(hours, (hour) => hour.requests);
    const parts = CAUSES.filter(([cause]) => mean(cause) > 0);
    return parts.length ? parts.map(([cause, name, style]) => [swatch(style), `${name} ${duration(mean(cause))} `]) : "Nothing";
  },
});

function cases(plan) {
  const rows = [
    { name: "What happened", ...plan.observed },
    ...plan.scenarios.map((each) => ({ name: plural(each.engines, "engine") + (each.engines === plan.engines ? ", as now" : ""), ...each })),
    ...(plan.twice_the_cache ? [{ name: "Twice the cache", ...plan.twice_the_cache }] : []),
  ];
  const longest = Math.max(...rows.map((row) => row.mean_seconds)) || 1;
  return table(rows, (row) => row.name, [
    ["Case", "name", (row) => row.name],
    ["Requests", "number wide-only", (row) => whole(row.requests)],
    ["In line", "number", (row) => duration(row.mean_wait_seconds)],
    ["95% within", "number wide-only", (row) => duration(row.p95_seconds)],
    ["Mean time", "number", (row) => [duration(row.mean_seconds), bar(row.mean_seconds / longest)]],
  ]);
}

function show({ running, latest }) {
  const { plan, error, time } = latest ?? {};
  const made = latest && `Made at ${moment(time)}${plan?.since ? `, from the requests for ${plan.models.join(", ")} since ${moment(plan.since)}` : ""}.`;
  byId("make-plan").ariaDisabled = running;
  patch(byId("plan-state"), running ? "Replaying the history. This can take a minute, or longer on a busy machine." : (made ?? "No plan has been made yet."));
  patch(
    byId("plan-answer"),
    error && el("p", { class: "banner bad" }, error),
    plan?.answer.map((sentence, index) => el("p", null, index ? sentence : el("strong", null, sentence))),
    plan?.caveats.map((caveat) => el("p", { class: "banner" }, caveat)),
  );
  byId("plan-figures").hidden = !plan?.hours;
  if (plan?.hours) {
    timeZone = plan.time_zone;
    patch(byId("plan-cases"), cases(plan));
    drawHours(plan.hours);
  }
}

const makePlan = () => change("POST", "plan", Object.fromEntries(new FormData(byId("make-plan").form)));

export default { load: () => admin("GET", "plan"), show, actions: { makePlan }, filtersItself: true, everyMs: ({ running }) => running && RUNNING_MS };
