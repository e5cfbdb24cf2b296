// The people behind front ends' keys, and those who have signed in.

import { byId, patch, pill } from "../dom.js";
import { button } from "./actions.js";
import { addressOf, exactly } from "./address.js";
import { below, link, requestsOf, statusColumn, tokenColumns } from "./cells.js";
import { listing } from "./listing.js";
import { admin } from "./session.js";

const REFRESH_MS = 15_000;

const rowButtons = ({ id, name, status }) => [
  link("Requests", requestsOf(id), `Requests of ${name}`),
  link("Usage", addressOf("usage", { user: exactly(id), by: "model" }), `Usage of ${name}`),
  status === "banned" ? link("Bans", "#bans") : button("Ban", `Ban ${name}`, { action: "ban", client: id, name }),
];

const LIST = {
  noun: ["person", "people"],
  keyOf: (person) => person.id,
  columns: [
    {
      title: "Name",
      style: "name",
      cell: ({ name, email, admin }) => [name, admin && [" ", pill("Admin")], below(email !== name && email)],
      sortBy: (person) => person.name,
    },
    statusColumn,
    { title: "Through", style: "name", cell: ({ key }) => key ?? "Sign-on", sortBy: (person) => person.key },
    { title: "Group", style: "name", cell: ({ group }) => group ?? "–", sortBy: (person) => person.group },
    { title: "Last seen", style: "nowrap", cell: ({ last_seen }) => last_seen ?? "–", sortBy: (person) => person.last_seen },
    ...tokenColumns,
    { style: "actions", cell: rowButtons },
  ],
  searched: (person) => [person.name, person.email, person.key, person.group, person.id],
  sort: "-this-month",
  whenEmpty: "Nobody yet. People appear here when they sign in, or use a key that is marked as used by many people.",
};

export default {
  load: () => admin("GET", "users"),
  show: ({ users }, params) => patch(byId("people-list"), listing(users, params, LIST)),
  filtersItself: true,
  everyMs: () => REFRESH_MS,
};
