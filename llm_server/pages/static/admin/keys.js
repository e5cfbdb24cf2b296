// Keys: the list, and making, editing, rotating and revoking them.

import { byId, copyOnClick, el, patch } from "../dom.js";
import { plural } from "../format.js";
import { button, download, saved, toast } from "./actions.js";
import { addressOf, exactly } from "./address.js";
import { below, inConfig, link, statePill, statusColumn, tokenColumns } from "./cells.js";
import { buttons, confirm, field, input, mistake, openDialog, openForm } from "./dialogs.js";
import { listing } from "./listing.js";
import { actor, admin, change } from "./calls.js";
import { changedTerms, describeTerms, termFields } from "./terms.js";

const REFRESH_MS = 10_000;
const LARGEST_LIST_BYTES = 2 ** 20;
const GRACES = { 0: "No longer", 3600: "For an hour", 86400: "For a day", 604800: "For a week" };
const WHEN = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "short" });
const WHOSE_QUOTA = { group: "its group's", user: "its owner's" };

let latest = { keys: [], groups: [] };

const pathOf = (name) => `keys/${encodeURIComponent(name)}`;

const graceOf = ({ grace_ends }) => grace_ends && `old secret works until ${WHEN.format(new Date(grace_ends))}`;

function rowButtons({ name, source, status }) {
  const isLive = status !== "revoked";
  const mayRotate = source === "managed" || (source === "config" && !actor.groups);
  return [
    source === "config" && inConfig(),
    source !== "config" && isLive && button("Edit", `Edit ${name}`, { action: "editKey", name }),
    mayRotate && isLive && button("Rotate", `Rotate ${name}`, { action: "rotateKey", name, source }),
    !actor.groups && link("Requests", addressOf("requests", { key: exactly(name) }), `Requests of ${name}`),
    link("Usage", addressOf("usage", { key: exactly(name), by: "model" }), `Usage of ${name}`),
    source !== "config" && isLive && button("Revoke", `Revoke ${name}`, { action: "revokeKey", name }),
  ];
}

const COLUMNS = [
  { title: "Name", style: "name", cell: (key) => [key.name, below(key.hint && `…${key.hint}`, key.user)], sortBy: (key) => key.name },
  { ...statusColumn, cell: (key) => [statePill(key.status), below(WHOSE_QUOTA[key.over_quota?.split(":")[0]], graceOf(key))] },
  { title: "Group", style: "name", cell: (key) => key.group ?? "–", sortBy: (key) => key.group },
  { title: "Terms", style: "name terms", cell: describeTerms },
  ...tokenColumns,
  { style: "actions", cell: rowButtons },
];

async function load() {
  const [{ keys }, { groups }] = await Promise.all([admin("GET", "keys"), admin("GET", "groups")]);
  return { keys, groups };
}

function show(data, params) {
  latest = data;
  const list = {
    noun: ["key"],
    keyOf: (key) => `${key.source} ${key.name}`,
    columns: COLUMNS,
    searched: (key) => [key.name, key.hint, key.user, key.group],
    sort: "name",
    whenEmpty: "No keys yet.",
  };
  patch(byId("key-list"), listing(data.keys, params, list));
}

function groupField(chosen = "") {
  const names = new Set([...(actor.groups ? [] : [""]), ...latest.groups.map((group) => group.name), ...(chosen ? [chosen] : [])]);
  const option = (name) => el("option", { value: name, selected: name === chosen ? "" : null }, name || "None");
  return names.size > 1 && field("Group", el("select", { name: "group", "data-term": "" }, [...names].map(option)), "for what is left empty below");
}

function openNewKeys(title, firstField, yes, readNames) {
  const firstKey = "This is the first key. From now on clients need one, unless the config says auth_required: false.";
  const content = [!latest.keys.length && !actor.groups && el("p", { class: "banner" }, firstKey), firstField, groupField(), termFields()];
  openForm(title, content, { yes }, async (form) => {
    const made = await change("POST", "keys", { group: form.elements.group?.value || undefined, ...(await readNames(form)), ...changedTerms(form) });
    return () => showNewKeys(made);
  });
}

// A spreadsheet would run a cell that starts like a formula. In many locales, each semicolon starts a cell.
const csvCell = (text) => `"${text.replace(/(^|;)(?=[ "]*[=+\-@])/g, "$1'").replaceAll('"', '""')}"`;

function showNewKeys({ keys: made, warnings = [] }) {
  const keys = made.map(({ name, key }) => ({ name, key: key ?? "(as before)" }));
  const isOne = keys.length === 1;
  const csv = ["name,key", ...keys.map(({ name, key }) => `${csvCell(name)},${key}`)].join("\r\n");
  const secret = el("pre", { id: "new-key-secret", tabindex: 0 }, isOne ? keys[0].key : csv);
  const [copy, save] = [el("button", { autofocus: "" }, "Copy"), !isOne && el("button", null, "Download CSV")];
  copyOnClick(copy, secret);
  if (save) save.addEventListener("click", () => download("keys.csv", `\ufeff${csv}\r\n`));
  const content = [
    el("p", null, isOne ? "Copy it now. It cannot be shown again." : "Save them now. They cannot be shown again."),
    secret,
    warnings.map((text) => el("p", { class: "banner" }, text)),
    buttons(copy, save, el("button", { class: "primary", "data-close": "" }, "Done")),
  ];
  openDialog(isOne ? `The key for ${keys[0].name}` : plural(keys.length, "new key"), content, { mayEscape: () => false });
}

async function readClassList(form) {
  const [file] = form.elements.class_list.files;
  if (file.size > LARGEST_LIST_BYTES) throw mistake("class_list", "The file is over 1 MB. Choose a list of names, saved as CSV.");
  const bytes = Array.from(new Uint8Array(await file.arrayBuffer()), (byte) => String.fromCharCode(byte));
  return { class_list_base64: btoa(bytes.join("")), name_column: form.elements.name_column.value.trim() || undefined };
}

const actions = {
  newKey() {
    openNewKeys("New key", field("Name", input("name", { required: "" })), "Create key", (form) => ({ name: form.elements.name.value.trim() }));
  },
  importKeys() {
    const file = input("class_list", { type: "file", accept: ".csv,.tsv,.txt", required: "" });
    const fields = [
      field("The list", file, "a CSV with a name or email column, or one name a line"),
      field("Name the keys by", input("name_column"), "a column's heading, if neither of those"),
    ];
    openNewKeys("Add a class list", el("div", {}, ...fields), "Create keys", readClassList);
  },
  editKey({ name }) {
    const key = latest.keys.find((each) => each.name === name && each.source !== "config" && each.status !== "revoked");
    openForm(`Edit ${name}`, [groupField(key.group ?? ""), termFields(key.own_terms, key)], { yes: "Save" }, async (form) => {
      saved(name, await change("PATCH", pathOf(name), changedTerms(form)));
    });
  },
  rotateKey({ name, source }) {
    const adopt = source === "config";
    const graces = Object.entries(GRACES).map(([value, text]) => el("option", { value }, text));
    const content = [
      el("p", null, actor.groups
        ? "It gets a new secret, and keeps its terms and its usage. Since you see that secret, it opens none of the key's stored files, batches and responses. Only the server's admin can give those back."
        : "It gets a new secret, and keeps its terms, its usage and what it has stored."),
      adopt && el("p", { class: "banner" }, "This key is in the config file. Rotating makes it a managed key, on the same terms."),
      field("The old secret works", el("select", { name: "grace" }, graces)),
    ];
    openForm(`Rotate ${name}?`, content, { yes: "Rotate key" }, async (form) => {
      const key = await change("POST", `${pathOf(name)}/rotate`, { grace: Number(form.elements.grace.value), adopt });
      return () => showNewKeys({ keys: [key], warnings: adopt ? [`Now delete ${name} from the config file.`] : [] });
    });
  },
  revokeKey({ name }) {
    confirm(`Revoke ${name}?`, "Its open requests end now. This cannot be undone.", "Revoke key", async () => {
      await change("DELETE", pathOf(name));
      toast(`${name} is revoked.`);
    });
  },
};

export default { load, show, actions, filtersItself: true, everyMs: () => REFRESH_MS };
