// The overview's charts: the last hour by the minute, or up to a month for any model and group.

import { byId, el, patch } from "../dom.js";
import { clock, duration, moment, rate, short, sum } from "../format.js";
import { queryOf } from "./address.js";
import { addChart, swatch } from "./charts.js";
import { admin } from "./calls.js";

const STALE_MS = 10_000;

let period = null; // the latest answer for more than the last hour, with its `query` and when it is stale

const overTime = {
  when: ({ start }) => (period ? `From ${moment(start)}` : `At ${clock(start)}`),
  axis: (bars) => (period ? [moment(bars[0].start), moment(bars[bars.length >> 1].start), "now"] : ["60 min ago", "30 min ago", "now"]),
};

const throughput = {
  ...overTime,
  title: "Throughput",
  unit: "tokens per second",
  level: short,
  power: 1,
  // The last bar is still filling up.
  bars: (bar, isLast) => [[isLast ? "faint" : "solid", bar.tokens_per_second]],
  describe(bars) {
    const peak = rate(Math.max(...bars.map((bar) => bar.tokens_per_second)));
    const hours = period?.bar_seconds / 3600;
    return bars.length > 1 ? `${peak} in the busiest ${hours > 1 ? `${hours} hours` : hours ? "hour" : "minute"}` : peak;
  },
};

const timing = (title, field) => ({
  ...overTime,
  title,
  power: 2, // a square-root axis, so that one long wait does not flatten the means
  level: (seconds) => (seconds < 1 ? duration(seconds) : `${short(seconds)} s`),
  bars: (bar) => (bar[field] ? [["faint", bar[field].longest], ["solid", bar[field].mean]] : []),
  describe(bars) {
    const known = bars.map((bar) => bar[field]).filter(Boolean);
    if (!known.length) return "Nothing measured";
    const mean = sum(known, ({ mean, count }) => mean * count) / sum(known, ({ count }) => count);
    const longest = Math.max(...known.map(({ longest }) => longest));
    return [swatch(""), `mean ${duration(mean)} `, swatch("faint"), `longest ${duration(longest)}`];
  },
});

const KINDS = [throughput, timing("Wait in line", "wait"), timing("Time to first token", "first_token")];
const charts = KINDS.map((kind) => addChart(byId("charts"), kind));

// The sums are in the records, which can be away while the queue is not. The rest of the overview then goes on.
export async function loadActivity({ days, model, group }) {
  const query = queryOf({ days, model, group });
  if (!days) return null;
  if (period?.query === query && Date.now() < period.staleAt) return period;
  return admin("GET", `charts${query}`).then((answer) => ({ ...answer, query, staleAt: Date.now() + STALE_MS }), (error) => ({ error }));
}

export function showActivity(loaded, minutes, params) {
  period = loaded?.bars ? loaded : null;
  patch(byId("charts-problem"), loaded?.error && `${loaded.error.message} The charts show the last hour.`);
  for (const [name, known] of [["model", period?.models], ["group", period?.groups]]) {
    const [select, chosen] = [byId(`charts-${name}`), params[name] ?? ""];
    const names = [...new Set(["", ...(known ?? []), chosen])];
    select.parentElement.hidden = !period;
    patch(select, names.map((each) => el("option", { value: each, "data-key": each }, each || "All")));
    if (select !== document.activeElement) select.value = chosen;
  }
  for (const draw of charts) draw(period?.bars ?? minutes);
}
