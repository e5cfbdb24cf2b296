// Bans: the list, banning and lifting.

import { byId, el, patch } from "../dom.js";
import { button, toast } from "./actions.js";
import { queryOf } from "./address.js";
import { below, clientCell, clientName, inConfig } from "./cells.js";
import { field, input, mistake, openForm, warning } from "./dialogs.js";
import { listing } from "./listing.js";
import { admin, change } from "./calls.js";

const REFRESH_MS = 10_000;
const KEYS_NAMED = 5;

// Two people may have one name. They differ in their address, or else in their id.
const fullName = ({ client, name, email }) => (name ? `${name} (${email && email !== name ? email : client})` : clientName({ client }));

const liftButton = (ban) =>
  ban.source === "config" ? inConfig() : button("Lift", `Lift the ban on ${fullName(ban)}`, { action: "lift", client: ban.client });

const LIST = {
  noun: ["ban"],
  keyOf: (ban) => `${ban.source} ${ban.client}`,
  columns: [
    { title: "Client", style: "name", cell: (ban) => [clientCell(ban), ban.name && below(ban.email !== ban.name && ban.email, ban.client)], sortBy: clientName },
    { title: "Reason", style: "name", cell: (ban) => ban.reason || "–" },
    { title: "Since", style: "nowrap", cell: (ban) => ban.created?.slice(0, 10) ?? "–", sortBy: (ban) => ban.created },
    { style: "actions beside", cell: liftButton },
  ],
  searched: (ban) => [ban.client, ban.name, ban.email, ban.reason],
  whenEmpty: "Nobody is banned.",
};

// A ban on an address also shuts out the keys that come from it, such as a front end's with all of its people.
async function warnOfKeysFrom(client) {
  if (/^(key|user|group):/.test(client)) return;
  const query = queryOf({ address: client.replace(/^ip:/, ""), key: "*", limit: 1000 });
  const { requests } = await admin("GET", `requests${query}`).catch(() => ({ requests: [] }));
  const keys = [...new Set(requests.map((request) => request.key))];
  const more = keys.length > KEYS_NAMED ? ` and ${keys.length - KEYS_NAMED} more` : "";
  if (keys.length) throw warning(`This also shuts out keys that were lately used from there: ${keys.slice(0, KEYS_NAMED).join(", ")}${more}.`);
}

const actions = {
  ban({ client, name, email }) {
    const content = [
      el("p", null, "Its open requests end now, and new ones are refused."),
      !client && field("Client", input("client", { required: "" }), "an address, a range, key:NAME or group:NAME"),
      field("Reason", input("reason", { autocapitalize: null, spellcheck: null }), "optional"),
    ];
    let warnedOf;
    openForm(client ? `Ban ${fullName({ client, name, email })}?` : "Ban a client", content, { yes: "Ban", tone: "danger" }, async (form) => {
      const target = client ?? form.elements.client.value.trim();
      if (target !== warnedOf) await warnOfKeysFrom((warnedOf = target));
      try {
        const ban = await change("POST", "bans", { client: target, reason: form.elements.reason.value.trim() || undefined });
        toast(`${fullName(ban)} is banned.`);
      } catch (error) {
        if (error.param !== "client" || error.status !== 400) throw error;
        throw mistake("client", "Write an address such as 192.0.2.7, a range such as 10.0.0.0/8, or key: or group: and a name.");
      }
    });
  },
  async lift({ client }) {
    toast(`${fullName(await change("DELETE", `bans${queryOf({ client })}`))} is no longer banned.`);
  },
};

export default {
  load: () => admin("GET", "bans"),
  show: ({ bans }, params) => patch(byId("ban-list"), listing(bans, params, LIST)),
  actions,
  filtersItself: true,
  everyMs: () => REFRESH_MS,
};
