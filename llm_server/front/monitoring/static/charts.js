// One bar for each minute of the last hour. The pointer, or the arrow keys, pick a minute to read.

import { el, patch } from "./dom.js";
import { clock, duration, rate, short } from "./format.js";

const HEIGHT = 100;
const sum = (numbers) => numbers.reduce((total, number) => total + number, 0);

const throughput = {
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
  title,
  power: 2, // a square-root axis, so that one long wait does not flatten the means
  level: (seconds) => (seconds < 1 ? duration(seconds) : `${short(seconds)} s`),
  bars: (minute) => (minute[field] ? [["faint", minute[field].longest], ["solid", minute[field].mean]] : []),
  describe(minutes) {
    const known = minutes.map((minute) => minute[field]).filter(Boolean);
    if (!known.length) return "Nothing measured";
    const mean = sum(known.map(({ mean, count }) => mean * count)) / sum(known.map(({ count }) => count));
    const longest = Math.max(...known.map(({ longest }) => longest));
    const swatch = (style) => el("span", { class: `swatch ${style}` });
    return [swatch(""), `mean ${duration(mean)} `, swatch("faint"), `longest ${duration(longest)}`];
  },
});

// Returns the function that draws new minutes.
export function addCharts(parent) {
  const kinds = [throughput, timing("Wait in line", "wait"), timing("Time to first token", "first_token")];
  const charts = kinds.map((kind) => addChart(parent, kind));
  return (minutes) => charts.forEach((draw) => draw(minutes));
}

function addChart(parent, kind) {
  const readout = el("p", { class: "note readout" });
  const label = `${kind.title} by minute. The arrow keys read each minute.`;
  const plot = el("div", { class: "plot", tabindex: 0, role: "group", "aria-label": label });
  const title = el("h2", null, kind.title, kind.unit && " ", kind.unit && el("small", null, kind.unit));
  parent.append(el("section", { class: "card chart" }, title, readout, plot));
  let minutes = [];
  let picked = null;

  function draw() {
    const minute = minutes[picked];
    patch(readout, minute && `At ${clock(minute.start)}: `, kind.describe(minute ? [minute] : minutes));
    patch(plot, picture(kind, minutes, picked));
  }
  function pick(index) {
    if (!minutes.length) return;
    picked = index == null ? null : Math.max(0, Math.min(minutes.length - 1, index));
    readout.setAttribute("aria-live", picked == null ? "off" : "polite");
    draw();
  }

  plot.addEventListener("pointermove", ({ clientX }) => {
    const { left, width } = plot.querySelector("svg").getBoundingClientRect();
    pick(Math.floor(((clientX - left) / width) * minutes.length));
  });
  plot.addEventListener("keydown", ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) pick(picked == null ? minutes.length - 1 : picked + step);
  });
  for (const event of ["pointerleave", "blur"]) plot.addEventListener(event, () => pick(null));
  return (latest) => {
    minutes = latest;
    draw();
  };
}

function picture(kind, minutes, picked) {
  const bars = minutes.flatMap((minute, index) =>
    kind.bars(minute, index === minutes.length - 1).map(([style, value]) => ({ index, style, value })),
  );
  const top = roundUp(Math.max(0, ...bars.map(({ value }) => value)) || 1);
  const rectangle = ({ index, style, value }) => {
    const height = Math.max(1.5, (value / top) ** (1 / kind.power) * HEIGHT);
    return el("rect", { class: style, x: index + 0.12, width: 0.76, y: HEIGHT - height, height });
  };
  const spans = (texts) => texts.map((text) => el("span", null, text));
  return [
    el("div", { class: "levels", "aria-hidden": true }, spans([kind.level(top), kind.level(top / 2 ** kind.power), "0"])),
    el(
      "svg",
      { viewBox: `0 0 ${minutes.length} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true },
      [0, HEIGHT / 2, HEIGHT].map((y) => el("line", { x1: 0, x2: minutes.length, y1: y, y2: y })),
      bars.filter(({ value }) => value > 0).map(rectangle),
      picked != null && el("rect", { class: "cursor", x: picked, width: 1, y: 0, height: HEIGHT }),
    ),
    el("div", { class: "times", "aria-hidden": true }, spans(["60 min ago", "30 min ago", "now"])),
  ];
}

function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * [1, 2, 3, 4, 6, 8, 10].find((step) => step * magnitude >= value * 0.999);
}
