// A bar chart. The pointer, or the arrow keys, pick a bar to read.

import { el, patch } from "../dom.js";

const HEIGHT = 100;

export const swatch = (style) => el("span", { class: `swatch ${style}` });

// Returns the function that draws new points. `kind` has a `title` and maybe a `unit`, the `power` of its axis, and
// functions: `bars` and `when` for a point, `describe` and `axis` for several, and `level` for a value.
export function addChart(parent, kind) {
  const readout = el("p", { class: "note readout" });
  const label = `${kind.title}. The arrow keys read each bar.`;
  const plot = el("div", { class: "plot", tabindex: 0, role: "group", "aria-label": label });
  const title = el("h2", null, kind.title, kind.unit && " ", kind.unit && el("small", null, kind.unit));
  parent.append(el("section", { class: "card chart" }, title, readout, plot));
  let points = [];
  let picked = null;

  function draw() {
    const point = points[picked];
    patch(readout, point && `${kind.when(point)}: `, kind.describe(point ? [point] : points));
    patch(plot, picture(kind, points, picked));
  }
  function pick(index) {
    if (!points.length) return;
    picked = index == null ? null : Math.max(0, Math.min(points.length - 1, index));
    readout.setAttribute("aria-live", picked == null ? "off" : "polite");
    draw();
  }

  plot.addEventListener("pointermove", ({ clientX }) => {
    const { left, width } = plot.querySelector("svg").getBoundingClientRect();
    pick(Math.floor(((clientX - left) / width) * points.length));
  });
  plot.addEventListener("keydown", ({ key }) => {
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) pick(picked == null ? points.length - 1 : picked + step);
  });
  for (const event of ["pointerleave", "blur"]) plot.addEventListener(event, () => pick(null));
  return (latest) => {
    points = latest;
    draw();
  };
}

function picture(kind, points, picked) {
  const bars = points.flatMap((point, index) =>
    kind.bars(point, index === points.length - 1).map(([style, value]) => ({ index, style, value })),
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
      { viewBox: `0 0 ${points.length} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true },
      [0, HEIGHT / 2, HEIGHT].map((y) => el("line", { x1: 0, x2: points.length, y1: y, y2: y })),
      bars.filter(({ value }) => value > 0).map(rectangle),
      picked != null && el("rect", { class: "cursor", x: picked, width: 1, y: 0, height: HEIGHT }),
    ),
    el("div", { class: "times", "aria-hidden": true }, spans(kind.axis(points))),
  ];
}

function roundUp(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return magnitude * [1, 2, 3, 4, 6, 8, 10].find((step) => step * magnitude >= value * 0.999);
}
