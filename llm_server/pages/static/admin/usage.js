// Usage over any period: totals, charts, who used most, and the same as CSV.

import { byId, el, figure, patch } from "../dom.js";
import { countedOf, duration, money, plural, short, sum, whole } from "../format.js";
import { download } from "./actions.js";
import { addressWith, exactly, queryOf, readAddress } from "./address.js";
import { bar } from "./cells.js";
import { addChart, swatch } from "./charts.js";
import { listing } from "./listing.js";
import { admin, adminFile } from "./calls.js";

const DAY_MS = 86_400_000;
const MOST_DAILY_BARS = 100; // a longer period gets a bar for each month
const MOST_ROWS = 1000;
const NOUNS = { key: ["key"], user: ["person", "people"], group: ["group"], model: ["model"], backend: ["backend"] };
const FILTERS = ["key", "user", "group", "model"];
const FIGURES = ["requests", "errors", "prompt_tokens", "generated_tokens", "cached_tokens", "estimated_cached_tokens", "engine_seconds", "cost"];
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

// A glob for any name that has this text in it, in any case.
const containing = (text) =>
  `*${[...text.trim()].map((c) => (c.toLowerCase() === c.toUpperCase() ? exactly(c) : `[${c.toLowerCase()}${c.toUpperCase()}]`)).join("")}*`;

const report = (query) => admin("GET", `usage${queryOf(query)}`).then(({ usage }) => usage);

// A filter stands for the name that it spells, if that has usage in the period, and else for a part of a name.
async function queryFor(params) {
  const [since, until] = periodOf(params);
  if (since > until) throw Object.assign(new Error("The first day comes after the last."), { status: 400 });
  const [filters, parts] = [{ since, until }, []];
  for (const name of FILTERS.filter((name) => params[name])) {
    const isWhole = /[*?[]|^user:/.test(params[name]) || (await report({ since, until, [name]: params[name], by: "month" })).length;
    filters[name] = isWhole ? params[name] : containing(params[name]);
    if (!isWhole) parts.push(`where the ${NOUNS[name][0]} has “${params[name].trim()}” in the name`);
  }
  return { filters, parts, by: Object.hasOwn(NOUNS, params.by) ? params.by : "key" };
}

async function load(params) {
  for (const label of document.querySelectorAll("[data-chosen]")) label.hidden = params.period !== "chosen";
  const { filters, parts, by } = await queryFor(params);
  const step = Date.parse(filters.until) - Date.parse(filters.since) < MOST_DAILY_BARS * DAY_MS ? "day" : "month";
  const [overTime, ranked] = await Promise.all([report({ ...filters, by: step }), report({ ...filters, by, sort: "tokens", limit: MOST_ROWS })]);
  // The totals are those of the rows. Where the list is cut off, one more row holds the rest.
  const rest = Object.fromEntries(FIGURES.map((field) => [field, Math.max(0, total(overTime, field) - total(ranked, field))]));
  const rows = ranked.length === MOST_ROWS && rest.requests ? [...ranked, { ...rest, isRest: true }] : ranked;
  return { points: everyStep(overTime, step, filters), rows, by, parts };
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
  chart("Tokens", ["generated_tokens", "generated", "solid"], countedOf, "in prompts"),
  chart("Requests", ["errors", "with errors", "bad"], (point) => point.requests, "without"),
];

function show({ points, rows, by, parts }, params) {
  const all = Object.fromEntries(FIGURES.map((field) => [field, total(rows, field)]));
  const [noun, nouns = `${noun}s`] = NOUNS[by];
  const named = rows.filter((row) => row[by]).length;
  const estimated = all.estimated_cached_tokens ? `; ${short(all.estimated_cached_tokens)} of them are an estimate` : "";
  patch(
    byId("usage-figures"),
    figure("Tokens", short(sum(rows, countedOf)), `${short(all.cached_tokens)} cached count as a tenth${estimated}`),
    all.cost > 0
      ? figure("Cost", money(all.cost), `and ${duration(all.engine_seconds)} of engine time`)
      : figure("Engine time", duration(all.engine_seconds), "in a slot"),
    figure("Requests", whole(all.requests), plural(all.errors, "error")),
    figure(`Active ${nouns}`, whole(named) + (rows.at(-1)?.isRest ? "+" : ""), PERIOD.formatRange(...periodOf(params).map((day) => new Date(day)))),
  );
  for (const draw of charts) draw(points);
  patch(byId("usage-title"), `By ${noun}`, parts.length > 0 && el("small", null, ` All usage ${parts.join(", and ")}`));
  const whenEmpty = FILTERS.some((name) => params[name]) ? "No usage in this period matches these filters." : "Nothing was used in this period.";
  const keyOf = (row) => (row.isRest ? "rest" : `of ${row.user_id ?? row[by] ?? ""}`);
  const list = { noun: ["row"], keyOf, columns: columns(by, rows), searched: () => [], sort: "-tokens", whenEmpty };
  patch(byId("usage-list"), listing(rows, { sort: params.sort, rows: params.rows }, list));
}

// What tells a person from others of the same name: their front end, and their address or else the end of their id.
function identity(row, rows) {
  if (!row.user_id) return null;
  const isShared = (field) => rows.some((other) => other !== row && other.user === row.user && other[field] === row[field]);
  const marks = [row.user_id.match(/^user:(.*)\//)?.[1], row.email !== row.user && row.email, (row.email ? isShared("email") : isShared("user")) && `…${row.user_id.slice(-6)}`];
  return marks.some(Boolean) && el("small", null, ` ${marks.filter(Boolean).join(" · ")}`);
}

function columns(by, rows) {
  const most = Math.max(1, ...rows.map(countedOf));
  const count = (title, valueOf, shown = whole) => ({ title, style: "number", cell: (row) => shown(valueOf(row), row), sortBy: valueOf });
  const narrowed = (row) => addressWith({ [by]: exactly(row.user_id ?? row[by]), by: by === "model" ? "" : "model" });
  const name = (row) => (by === "backend" ? row[by] : [el("a", { href: narrowed(row) }, row[by]), identity(row, rows)]);
  const nameless = (row) => el("small", null, row.isRest ? "All others" : `No ${NOUNS[by][0]}`);
  const cached = (tokens, row) => (row.estimated_cached_tokens ? el("span", { title: "The scheduler's estimate, in whole or in part" }, `≈\u00a0${whole(tokens)}`) : whole(tokens));
  return [
    { title: "Name", style: "name", cell: (row) => (row[by] ? name(row) : nameless(row)), sortBy: (row) => row[by] },
    { style: "share", cell: (row) => bar(countedOf(row) / most) },
    count("Tokens", countedOf),
    count("Prompt", (row) => row.prompt_tokens),
    count("Cached", (row) => row.cached_tokens, cached),
    count("Generated", (row) => row.generated_tokens),
    count("Engine time", (row) => row.engine_seconds, duration),
    rows.some((row) => row.cost) && count("Cost", (row) => row.cost, money),
    count("Requests", (row) => row.requests),
    count("Errors", (row) => row.errors),
  ].filter(Boolean);
}

async function save(name, query) {
  download(`${name}.csv`, await (await adminFile("GET", `usage${queryOf({ ...query, format: "csv" })}`)).blob());
}

async function downloadUsage({ daily }) {
  const { filters, by } = await queryFor(readAddress().params);
  const columns = [daily && "day", by, ["key", "user"].includes(by) && "group"].filter(Boolean).join(",");
  await save(`usage-${filters.since}-to-${filters.until}`, { ...filters, by: columns, sort: !daily && "tokens" });
}

// Of the month in which the period ends.
async function downloadStatement() {
  const { filters: { since, until, ...filters } } = await queryFor(readAddress().params);
  await save(`statement-${until.slice(0, 7)}`, { ...filters, statement: until.slice(0, 7) });
}

export default { load, show, actions: { downloadUsage, downloadStatement } };
