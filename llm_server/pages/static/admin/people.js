// The people behind front ends' keys, and those who have signed in.

import { byId, el, patch, pill } from "../dom.js";
import { button, toast } from "./actions.js";
import { addressOf, exactly, queryOf } from "./address.js";
import { below, link, requestsOf, statusColumn, tokenColumns } from "./cells.js";
import { field, input, openForm } from "./dialogs.js";
import { listing } from "./listing.js";
import { admin, change } from "./calls.js";

const REFRESH_MS = 15_000;

let latest = [];

const rowButtons = ({ id, name, email, status, linked }) => [
  link("Requests", requestsOf(id), `Requests of ${name}`),
  link("Usage", addressOf("usage", { user: exactly(id), by: "model" }), `Usage of ${name}`),
  button("Link", `Link ${name}`, { action: "linkPerson", id }),
  linked.length > 0 && button("Unlink", `Unlink ${name}`, { action: "unlinkPerson", id }),
  status === "banned" ? link("Bans", "#bans") : button("Ban", `Ban ${name}`, { action: "ban", client: id, name, email }),
];

const wayOf = (client) => (client.startsWith("key:") ? `key ${client.slice(4)}` : (client.match(/^user:(.+)\//)?.[1] ?? "Sign-on"));
const through = ({ id, linked }) => (linked.length ? linked : [id]).map(wayOf).join(", ");

const LIST = {
  noun: ["person", "people"],
  keyOf: (person) => person.id,
  columns: [
    {
      title: "Name",
      style: "name",
      cell: ({ id, name, email, admin }) => [name, admin && [" ", pill("Admin")], below(email ? email !== name && email : id)],
      sortBy: (person) => person.name,
    },
    statusColumn,
    { title: "Through", style: "name", cell: through, sortBy: through },
    { title: "Group", style: "name", cell: ({ group }) => group ?? "–", sortBy: (person) => person.group },
    { title: "Last seen", style: "nowrap", cell: ({ last_seen }) => last_seen ?? "–", sortBy: (person) => person.last_seen },
    ...tokenColumns,
    { style: "actions", cell: rowButtons },
  ],
  searched: (person) => [person.name, person.email, person.key, person.group, person.id, ...person.linked],
  sort: "-this-month",
  whenEmpty: "Nobody yet. People appear here when they sign in, or use a key that is marked as used by many people.",
};

const actions = {
  linkPerson({ id }) {
    const { name, email, linked } = latest.find((person) => person.id === id);
    const content = [
      el("p", null, "They become one person, with one group, quota and ban. What each has stored stays its own."),
      field("Link to", input("clients", { required: "", value: email }), "key:NAME, a person's id, or an email for all who have it"),
    ];
    openForm(`Link ${name}`, content, { yes: "Link" }, async (form) => {
      const person = await change("POST", "links", { clients: [linked[0] ?? id, form.elements.clients.value.trim()] });
      toast(`${person.name} is now one person, through ${through(person)}.`);
    });
  },
  unlinkPerson({ id }) {
    const { name, linked } = latest.find((person) => person.id === id);
    const options = linked.map((client) => el("option", { value: client }, wayOf(client)));
    openForm(`Unlink ${name}`, field("Take out", el("select", { name: "client" }, options)), { yes: "Unlink" }, async (form) => {
      await change("DELETE", `links${queryOf({ client: form.elements.client.value })}`);
    });
  },
};

export default {
  load: () => admin("GET", "users"),
  show: ({ users }, params) => patch(byId("people-list"), listing((latest = users), params, LIST)),
  actions,
  filtersItself: true,
  everyMs: () => REFRESH_MS,
};
