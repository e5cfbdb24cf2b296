// A long list: searched, sorted and shown a page at a time, by the filters in the address.

import { el } from "../dom.js";
import { plural, whole } from "../format.js";
import { addressWith, changeFilters } from "./address.js";

const PAGE = 50;
const EXACT = ["status", "group"]; // the filters that a row's field of that name must equal
const COLLATOR = new Intl.Collator(undefined, { numeric: true, sensitivity: "base" });

const plainly = (text) => text.normalize("NFKD").replace(/\p{M}/gu, "").toLowerCase();

// A column has a `title` and a `cell` function, and maybe a `style` and a `sortBy` function. One without a title holds
// buttons. On a phone each row becomes a card, whose cells carry their titles.
export function rowsTable(rows, keyOf, columns, sort = "") {
  const cell = (row) => ({ title, style, cell }) => el("td", { class: style, "data-label": title }, cell(row));
  return el(
    "table",
    null,
    el("thead", null, el("tr", null, columns.map((column) => heading(column, sort)))),
    el("tbody", null, rows.map((row) => el("tr", { "data-key": keyOf(row) }, columns.map(cell(row))))),
  );
}

const sortName = ({ title }) => title.toLowerCase().replaceAll(" ", "-");

function heading(column, sort) {
  const { title, style, sortBy } = column;
  if (!sortBy) return el("th", { scope: "col", class: style }, title ?? el("span", { class: "unseen" }, style === "share" ? "Share" : "Actions"));
  const name = sortName(column);
  const order = { [name]: "ascending", [`-${name}`]: "descending" }[sort];
  const isDownNext = order ? order === "ascending" : style === "number";
  const sorter = el("button", { class: "sort", "data-sort": isDownNext ? `-${name}` : name }, title);
  return el("th", { scope: "col", class: style, "aria-sort": order }, sorter);
}

export function listing(rows, params, { noun, keyOf, columns, searched, whenEmpty, sort: usualSort = "" }) {
  if (!rows.length) return el("p", { class: "empty" }, whenEmpty);
  const words = plainly(params.search ?? "").split(/\s+/);
  const found = rows.filter((row) => {
    const text = plainly(searched(row).join("\n"));
    return words.every((word) => text.includes(word)) && EXACT.every((name) => !params[name] || row[name] === params[name]);
  });
  const sort = params.sort ?? usualSort;
  const sortBy = columns.find((column) => column.sortBy && sortName(column) === sort.replace(/^-/, ""))?.sortBy;
  if (sortBy) found.sort((a, b) => compare(sortBy(a), sortBy(b)) * (sort.startsWith("-") ? -1 : 1));
  const most = Number(params.rows) || PAGE;
  const count = plural(found.length, ...noun) + (found.length < rows.length ? ` of ${whole(rows.length)}` : "");
  return [
    params.group && chip("group", `Group ${params.group}`),
    found.length ? rowsTable(found.slice(0, most), keyOf, columns, sort) : el("p", { class: "empty" }, "Nothing matches."),
    el(
      "footer",
      null,
      el("small", { role: "status" }, count, found.length > most && `; the first ${whole(most)} are shown`),
      found.length > most && el("a", { href: addressWith({ rows: most + 4 * PAGE }) }, "Show more"),
    ),
  ];
}

const compare = (a, b) => (typeof a === "number" ? a - b : COLLATOR.compare(a ?? "", b ?? ""));

// A filter that came with a link, and has no field of its own.
export const chip = (name, text) =>
  el("a", { class: "chip name", href: addressWith({ [name]: "", before: "" }), "aria-label": `Remove the filter: ${text}` }, `${text} ×`);

document.addEventListener("click", ({ target }) => target.dataset?.sort && changeFilters({ sort: target.dataset.sort }));
