// Why a request waits, in the same words wherever that is shown.

import { duration } from "../format.js";

const SHORTEST_NAMED = 0.05; // seconds

// What it waits for, and what the admin can do about much of that.
const REASONS = {
  slot: ["a free slot", "The engines were full. More slots or another engine would shorten this."],
  paused: ["a slot after a pause", "It gave its slot to someone who had less, or a higher priority."],
  cache: ["room in a cache", "Long sessions filled the engines' caches, or it waited for the engine that had its prompt."],
  loading: ["the model to load", "A longer idle_stop, or a device of its own, keeps a model loaded."],
  own_limit: ["the client's own limit", "Its client was at simultaneous_requests. More engines would not help."],
  quota: ["the client's quota", "Other requests had taken what its quota, budget or token rate allowed. More engines would not help."],
  down: ["a working backend", "No backend for its model was up, or an attempt had just failed."],
};

export const awaited = (reason) => REASONS[reason][0];
export const advice = (reason) => REASONS[reason][1];
export const listed = (parts) => new Intl.ListFormat("en").format(parts.filter(Boolean));

// [reason, amount] for each that counts, the largest first.
export const ranked = (amounts) => Object.entries(amounts).filter(([, amount]) => amount >= SHORTEST_NAMED).sort((a, b) => b[1] - a[1]);

// As in "9 s for the model to load and 1 s for a free slot".
export const byReason = (amounts, show = duration) => listed(ranked(amounts).map(([reason, amount]) => `${show(amount)} for ${awaited(reason)}`));
