// Usage over any period: totals, charts, who used most, and the same as CSV.

import { byId, el, figure, patch } from "../dom.js";
import { plural, short, sum, tokensOf, whole } from "../format.js";
import { download } from "./actions.js";
import { addressWith, exactly, queryOf, readAddress } from "./address.js";
import { bar } from "./cells.js";
import { addChart, swatch } from "./charts.js";
import { listing } from "./listing.js";
import { admin, adminFile } from "./session.js";

const DAY_MS = 86_400_000;
const MOST_DAILY_BARS = 100; // a longer period gets a bar for each month
const MOST_ROWS = 1000;
const NOUNS = { key: ["key"], user: ["person", "people"], group: ["group"], model: ["model"], backend: ["backend"] };
const DATES = {
  day: new Intl.DateTimeFormat(undefined, { day: "numeric", month: "short", timeZone: "UTC" }),
  month: new Intl.DateTimeFormat(undefined, { month: "short", year: "numeric", timeZone: "UTC" }),
};
const PERIOD = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeZone: "UTC" });

const dayOf = (milliseconds) => new Date(milliseconds).toISOString().slice(0, 10);
const total = (rows, field) => sum(rows, (row) => row[field] ?? 0);

function periodOf({ period, since, until }) {
  const now = Date.now();
  const [today, lastDays] = [dayOf(now), (count) => [dayOf(now - (count - 1) * DAY_MS), dayOf(now)]];
  const monthUpTo = (day) => [`${day.slice(0, 8)}01`, day];
  if (period === "chosen") return [since || dayOf(Date.parse(until || today) - 6 * DAY_MS), until || today];
  if (period === "month") return monthUpTo(today);
  if (period === "last-month") return monthUpTo(dayOf(Date.parse(monthUpTo(today)[0]) - DAY_MS));
  return lastDays(period === "today" ? 1 : Number(period) || 7);
}

function queryFor(params) {
  const [since, until] = periodOf(params);
  const { key, user, group, model } = params;
  const by = Object.hasOwn(NOUNS, params.by) ? params.by : "key";
  // A list of people leaves out the traffic that is nobody's in particular.
  return { filters: { since, until, key, user, group, model }, by, ranking: { by, sort: "tokens", user: user || (by === "user" && "*") } };
}

async function load(params) {
  const { filters, by, ranking } = queryFor(params);
  for (const label of document.querySelectorAll("[data-chosen]")) label.hidden = params.period !== "chosen";
  if (filters.since > filters.until) throw Object.assign(new Error("The first day comes after the last."), { status: 400 });
  const step = Date.parse(filters.until) - Date.parse(filters.since) < MOST_DAILY_BARS * DAY_MS ? "day" : "month";
  const report = (more) => admin("GET", `usage${queryOf({ ...filters, ...more })}`).then(({ usage }) => usage);
  const [overTime, ranked] = await Promise.all([report({ by: step }), report({ ...ranking, limit: MOST_ROWS })]);
  return { points: everyStep(overTime, step, filters), ranked, by };
}

// With an empty point for each day or month in which nothing was used.
function everyStep(rows, step, { since, until }) {
  const [byName, points, length] = [new Map(rows.map((row) => [row[step], row])), [], step === "day" ? 10 : 7];
  for (const date = new Date(since.slice(0, length)); date <= new Date(until); ) {
    points.push({ label: DATES[step].format(date), ...byName.get(dayOf(date).slice(0, length)) });
    if (step === "day") date.setUTCDate(date.getUTCDate() + 1);
    else date.setUTCMonth(date.getUTCMonth() + 1);
  }
  return points;
}

// The part is drawn in front of the whole.
const chart = (title, [part, partName, partStyle], wholeOf, restName) =>
  addChart(byId("usage-charts"), {
    title,
    power: 1,
    level: short,
    when: (point) => point.label,
    axis: (points) => [...new Set([points[0].label, points.at(-1).label])],
    bars: (point) => (point.requests ? [["faint", wholeOf(point)], [partStyle, point[part]]] : []),
    describe(points) {
      const [all, some] = [sum(points, (point) => (point.requests ? wholeOf(point) : 0)), total(points, part)];
      return [swatch(partStyle), `${whole(some)} ${partName} `, swatch("faint"), `${whole(all - some)} ${restName}`];
    },
  });

const charts = [
  chart("Tokens", ["generated_tokens", "generated", "solid"], tokensOf, "in prompts"),
  chart("Requests", ["errors", "with errors", "bad"], (point) => point.requests, "without"),
];

function show({ points, ranked, by }, params) {
  const [prompt, generated, requests] = ["prompt_tokens", "generated_tokens", "requests"].map((field) => total(points, field));
  const [noun, nouns = `${noun}s`] = NOUNS[by];
  const named = ranked.filter((row) => row[by]).length;
  patch(
    byId("usage-figures"),
    figure("Tokens", short(prompt + generated), `${whole(prompt + generated)} in all`),
    figure("Generated", short(generated), `and ${short(prompt)} in prompts`),
    figure("Requests", whole(requests), plural(total(points, "errors"), "error")),
    figure(`Active ${nouns}`, whole(named) + (ranked.length === MOST_ROWS ? "+" : ""), PERIOD.formatRange(...periodOf(params).map((day) => new Date(day)))),
  );
  for (const draw of charts) draw(points);
  patch(byId("usage-title"), `By ${noun}`);
  const list = { noun: NOUNS[by], keyOf: (row) => row.user_id ?? row[by], columns: columns(by, ranked), searched: () => [] };
  patch(byId("usage-list"), listing(ranked, { sort: params.sort, rows: params.rows }, { ...list, sort: "-tokens", whenEmpty: "Nothing was used in this period." }));
}

// Two front ends may each have a person of the same name.
function frontEnd({ user_id }) {
  const key = user_id?.match(/^user:(.*)\//)?.[1];
  return key && el("small", null, ` ${key}`);
}

function columns(by, ranked) {
  const most = Math.max(1, ...ranked.map(tokensOf));
  const count = (title, valueOf) => ({ title, style: "number", cell: (row) => whole(valueOf(row)), sortBy: valueOf });
  const narrowed = (row) => addressWith({ [by]: exactly(row.user_id ?? row[by]), by: by === "model" ? "" : "model" });
  const name = (row) => (by === "backend" ? row[by] : [el("a", { href: narrowed(row) }, row[by]), frontEnd(row)]);
  return [
    { title: "Name", style: "name", cell: (row) => (row[by] ? name(row) : el("small", null, `No ${NOUNS[by][0]}`)), sortBy: (row) => row[by] },
    { style: "share", cell: (row) => bar(tokensOf(row) / most) },
    count("Tokens", tokensOf),
    count("Prompt", (row) => row.prompt_tokens),
    count("Generated", (row) => row.generated_tokens),
    count("Requests", (row) => row.requests),
    count("Errors", (row) => row.errors),
  ];
}

async function downloadUsage({ daily }) {
  const { filters, by, ranking } = queryFor(readAddress().params);
  const query = queryOf({ ...filters, ...ranking, ...(daily && { by: `day,${by}`, sort: "" }), format: "csv" });
  download(`usage-${filters.since}-to-${filters.until}.csv`, await (await adminFile("GET", `usage${query}`)).blob());
}

export default { load, show, actions: { downloadUsage } };
