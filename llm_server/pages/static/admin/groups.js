// Groups: the list, and making, editing and deleting them.

import { byId, el, patch } from "../dom.js";
import { whole } from "../format.js";
import { button, saved, toast } from "./actions.js";
import { addressOf, exactly } from "./address.js";
import { below, inConfig, link, statusColumn, tokenColumns } from "./cells.js";
import { confirm, field, input, openForm } from "./dialogs.js";
import { listing } from "./listing.js";
import { actor, admin, change } from "./calls.js";
import { cacheField, changedTerms, describeTerms, termFields } from "./terms.js";

const REFRESH_MS = 10_000;

let latest = [];

const pathOf = (name) => `groups/${encodeURIComponent(name)}`;
const sharing = () => el("p", { class: "note" }, "Its keys share its tokens and one place in the fair share. They inherit the other terms.");

const adminsField = (admins = []) =>
  field("Its own admins", input("admins", { "data-term": "", value: admins.join(", ") }), "email:ADDRESS, key:NAME or a provider's group; separated by commas");

const rowButtons = ({ name, source }) => [
  source === "config" ? inConfig() : !actor.groups && button("Edit", `Edit ${name}`, { action: "editGroup", name }),
  link("Usage", addressOf("usage", { group: exactly(name) }), `Usage of ${name}`),
  source !== "config" && !actor.groups && button("Delete", `Delete ${name}`, { action: "deleteGroup", name }),
];

const LIST = {
  noun: ["group"],
  keyOf: (group) => `${group.source} ${group.name}`,
  columns: [
    { title: "Name", style: "name", cell: ({ name, admins }) => [name, below(admins.length > 0 && `run by ${admins.join(", ")}`)], sortBy: (group) => group.name },
    statusColumn,
    { title: "Terms", style: "name terms", cell: describeTerms },
    {
      title: "Keys",
      style: "number",
      cell: ({ name, keys }) => el("a", { href: addressOf("keys", { group: name }), "aria-label": `The ${keys} keys of ${name}` }, whole(keys)),
      sortBy: (group) => group.keys,
    },
    ...tokenColumns,
    { style: "actions", cell: rowButtons },
  ],
  searched: (group) => [group.name],
  sort: "name",
  whenEmpty: "No groups yet. A group gives a class or a team one quota and one fair share.",
};

const actions = {
  newGroup() {
    openForm("New group", [sharing(), field("Name", input("name", { required: "" })), adminsField(), termFields(), cacheField()], { yes: "Create group" }, async (form) => {
      const name = form.elements.name.value.trim();
      saved(name, await change("POST", "groups", { name, ...changedTerms(form) }));
    });
  },
  editGroup({ name }) {
    const group = latest.find((each) => each.name === name && each.source !== "config");
    openForm(`Edit ${name}`, [sharing(), adminsField(group.admins), termFields(group.own_terms, group), cacheField(group.own_terms)], { yes: "Save" }, async (form) => {
      saved(name, await change("PATCH", pathOf(name), changedTerms(form)));
    });
  },
  deleteGroup({ name }) {
    confirm(`Delete ${name}?`, "A group can be deleted once it has no keys. Its usage stays on record.", "Delete group", async () => {
      await change("DELETE", pathOf(name));
      toast(`${name} is deleted.`);
    });
  },
};

export default {
  load: () => admin("GET", "groups"),
  show: ({ groups }, params) => patch(byId("group-list"), listing((latest = groups), params, LIST)),
  actions,
  filtersItself: true,
  everyMs: () => REFRESH_MS,
};
