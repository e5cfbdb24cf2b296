// What several sections show in the same way.

import { el, pill } from "../dom.js";
import { whole } from "../format.js";
import { addressOf, exactly } from "./address.js";

const TONES = {
  good: ["up", "active", "ready", "completed", "in_progress"],
  warn: ["draining", "drained", "leaving", "loading", "stopping", "over_quota", "cancelling"],
  bad: ["down", "failed", "banned", "no_group"],
};

export const sentence = (code) => code[0].toUpperCase() + code.slice(1).replaceAll("_", " ");
export const statePill = (state) => pill(sentence(state), Object.keys(TONES).find((tone) => TONES[tone].includes(state)));
export const inConfig = () => el("small", { title: "Change it in the config file" }, "in config");
export const below = (...text) => text.some(Boolean) && el("small", { class: "below" }, text.filter(Boolean).join(" · "));

export const clientName = ({ client, name }) => name ?? client.replace(/^(ip|key|group):/, "");

// A key could be named like an address, so keys and groups are marked.
export function clientCell({ client, name }) {
  const kind = !name && client.match(/^(key|group):/)?.[1];
  return [el("bdi", null, clientName({ client, name })), kind && el("small", null, ` ${kind}`)];
}

export const requestsOf = (client) =>
  addressOf("requests", { [client.startsWith("user:") ? "user" : "client"]: exactly(client) });

export const link = (text, address, label) => el("a", { class: "quiet", href: address, "aria-label": label }, text);

export const bar = (share, tone = "") =>
  el(
    "svg",
    { class: `bar ${tone}`, viewBox: "0 0 100 1", preserveAspectRatio: "none", "aria-hidden": true },
    el("rect", { width: Math.min(100, 100 * share), height: 1 }),
  );

// Whole figures, since rounded ones hide whether a quota is reached.
function used(tokens, quota) {
  if (!quota) return whole(tokens);
  const tone = tokens >= quota ? "bad" : "";
  return [el("span", { class: tone }, whole(tokens)), " ", el("small", null, `/\u00a0${whole(quota)}`), bar(tokens / quota, tone)];
}

export const statusColumn = { title: "Status", style: "beside", cell: (row) => statePill(row.status), sortBy: (row) => row.status };

export const tokenColumns = [
  ["Tokens today", "tokens_today", "tokens_per_day"],
  ["This month", "tokens_this_month", "tokens_per_month"],
].map(([title, spent, quota]) => ({
  title,
  style: "number",
  cell: (row) => used(row[spent] ?? 0, row[quota]),
  sortBy: (row) => row[spent] ?? 0,
}));
