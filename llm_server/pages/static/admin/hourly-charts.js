// The overview's charts: one bar for each minute of the last hour.

import { clock, duration, rate, short, sum } from "../format.js";
import { swatch } from "./charts.js";

const byMinute = {
  when: (minute) => `At ${clock(minute.start)}`,
  axis: () => ["60 min ago", "30 min ago", "now"],
};

const throughput = {
  ...byMinute,
  title: "Throughput",
  unit: "tokens per second",
  level: short,
  power: 1,
  // The last minute is still filling up.
  bars: (minute, isLast) => [[isLast ? "faint" : "solid", minute.tokens_per_second]],
  describe(minutes) {
    const peak = rate(Math.max(...minutes.map((minute) => minute.tokens_per_second)));
    return minutes.length > 1 ? `${peak} in the busiest minute` : peak;
  },
};

const timing = (title, field) => ({
  ...byMinute,
  title,
  power: 2, // a square-root axis, so that one long wait does not flatten the means
  level: (seconds) => (seconds < 1 ? duration(seconds) : `${short(seconds)} s`),
  bars: (minute) => (minute[field] ? [["faint", minute[field].longest], ["solid", minute[field].mean]] : []),
  describe(minutes) {
    const known = minutes.map((minute) => minute[field]).filter(Boolean);
    if (!known.length) return "Nothing measured";
    const mean = sum(known, ({ mean, count }) => mean * count) / sum(known, ({ count }) => count);
    const longest = Math.max(...known.map(({ longest }) => longest));
    return [swatch(""), `mean ${duration(mean)} `, swatch("faint"), `longest ${duration(longest)}`];
  },
});

export const HOURLY_CHARTS = [throughput, timing("Wait in line", "wait"), timing("Time to first token", "first_token")];
