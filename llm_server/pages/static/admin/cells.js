// What several sections show in the same way.

import { el, pill } from "../dom.js";
import { money, whole } from "../format.js";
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
function used(amount, most, shown) {
  if (most == null) return shown(amount);
  const tone = amount >= most ? "bad" : "";
  return [el("span", { class: tone }, shown(amount)), " ", el("small", null, `/\u00a0${shown(most)}`), bar(most ? amount / most : 1, tone)];
}

const spent = (cost, budget) => (cost > 0 || budget != null) && el("small", { class: "below" }, "Cost ", used(cost, budget, money));

export const statusColumn = { title: "Status", style: "beside", cell: (row) => statePill(row.status), sortBy: (row) => row.status };

export const tokenColumns = [
  ["Tokens today", "today", "day"],
  ["This month", "this_month", "month"],
].map(([title, when, period]) => ({
  title,
  style: "number",
  cell: (row) => [used(row[`tokens_${when}`] ?? 0, row[`tokens_per_${period}`], whole), spent(row[`cost_${when}`] ?? 0, row[`budget_per_${period}`])],
  sortBy: (row) => row[`tokens_${when}`] ?? 0,
}));
