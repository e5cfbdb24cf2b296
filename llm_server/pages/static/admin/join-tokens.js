// Join tokens: the list, making one and revoking it.

import { byId, copyOnClick, el, patch } from "../dom.js";
import { plural, whole } from "../format.js";
import { button, toast } from "./actions.js";
import { inConfig } from "./cells.js";
import { buttons, confirm, field, input, openDialog, openForm } from "./dialogs.js";
import { listing } from "./listing.js";
import { admin, change } from "./calls.js";

const REFRESH_MS = 3000;

const revokeButton = ({ name, source, workers }) =>
  source === "config" ? inConfig() : button("Revoke", `Revoke the join token ${name}`, { action: "revokeToken", name, workers });

const LIST = {
  noun: ["join token"],
  keyOf: (token) => `${token.source} ${token.name} ${token.hint}`,
  columns: [
    { title: "Name", style: "name", cell: (token) => token.name, sortBy: (token) => token.name },
    { title: "Models", style: "name", cell: (token) => token.models.join(", ") },
    { title: "Workers", style: "number", cell: (token) => `${whole(token.workers)} of ${whole(token.max_workers)}`, sortBy: (token) => token.workers },
    { title: "Made", style: "nowrap", cell: (token) => token.created?.slice(0, 10) ?? "–", sortBy: (token) => token.created },
    { style: "actions beside", cell: revokeButton },
  ],
  searched: (token) => [token.name, ...token.models],
  whenEmpty: "There are no join tokens. With one, a GPU behind a firewall can join by dialling out.",
};

function showNewToken({ name, token }) {
  const url = new URL(".", document.baseURI).href.replace(/\/$/, "");
  const text = `LLM_SERVER_JOIN_TOKEN=${token} llm-server join ${url} --backend http://127.0.0.1:8000`;
  const [command, copy] = [el("pre", { id: "new-join-command", tabindex: 0 }, text), el("button", { autofocus: "" }, "Copy")];
  copyOnClick(copy, command);
  const content = [
    el("p", null, "Run this beside the engine. Copy it now, since the token cannot be shown again."),
    command,
    buttons(copy, el("button", { class: "primary", "data-close": "" }, "Done")),
  ];
  openDialog(`The join token ${name}`, content, { mayEscape: () => false });
}

const actions = {
  newToken() {
    const content = [
      el("p", null, "Whoever holds it sees the prompts that are sent to its workers, and writes their replies."),
      field("Name", input("name", { required: "" })),
      field("Models", input("models", { required: "" }), "separated by commas; * works"),
      field("Most workers", input("max_workers", { type: "number", min: 1, max: 1000, placeholder: 64 })),
    ];
    openForm("New join token", content, { yes: "Make the token" }, async ({ elements }) => {
      const made = await change("POST", "join-tokens", {
        name: elements.name.value.trim(),
        models: elements.models.value.split(",").map((model) => model.trim()).filter(Boolean),
        max_workers: Number(elements.max_workers.value) || undefined,
      });
      return () => showNewToken(made);
    });
  },
  revokeToken({ name, workers }) {
    const effect = Number(workers) ? `This disconnects ${plural(Number(workers), "worker")} now. ` : "";
    confirm(`Revoke ${name}?`, `${effect}Nothing can join with it again.`, "Revoke", async () => {
      await change("DELETE", `join-tokens/${encodeURIComponent(name)}`);
      toast(`${name} is revoked.`);
    });
  },
};

export default {
  load: () => admin("GET", "join-tokens"),
  show: ({ join_tokens }, params) => patch(byId("token-list"), listing(join_tokens, params, LIST)),
  actions,
  filtersItself: true,
  everyMs: () => REFRESH_MS,
};
