// The audit trail: who changed what, and when.

import { byId, el, patch } from "../dom.js";
import { addressWith, queryOf } from "./address.js";
import { below } from "./cells.js";
import { chip, rowsTable } from "./listing.js";
import { admin } from "./calls.js";

const WHEN = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });
const ACTORS = { admin_key: "The admin key", config: "The config file", server: "The server" };

function describeChange([field, sides]) {
  const [before, after] = ["old", "new"].map((side) => (side in sides ? JSON.stringify(sides[side]) : "unset"));
  return el("div", null, `${field}: ${"old" in sides ? `${before} → ` : ""}${after}`);
}

const COLUMNS = [
  { title: "When", style: "nowrap", cell: ({ time }) => WHEN.format(new Date(time)) },
  { title: "Who", style: "name", cell: (entry) => [ACTORS[entry.by] ?? entry.by_name, below(!ACTORS[entry.by] && entry.by, entry.from)] },
  { title: "Action", style: "nowrap", cell: ({ action }) => action },
  { title: "Target", style: "name", cell: ({ target }) => target },
  { title: "Changes", style: "name terms", cell: ({ changes }) => Object.entries(changes).map(describeChange) },
];

function show({ entries, next }, { before }) {
  patch(
    byId("audit-list"),
    before && chip("before", "Older entries"),
    entries.length ? rowsTable(entries, (entry) => entry.id, COLUMNS) : el("p", { class: "empty" }, "Nothing matches."),
    next && el("footer", null, el("a", { href: addressWith({ before: next }) }, "Older")),
  );
}

export default { load: ({ search, since, until, before }) => admin("GET", `audit${queryOf({ search, since, until, before })}`), show };
