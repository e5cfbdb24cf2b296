// The terms of a key or a group: in a few words for a list, and as the fields of a form.

import { el } from "../dom.js";
import { money, whole } from "../format.js";
import { field, input, mistake } from "./dialogs.js";

const LIMITS = {
  simultaneous_requests: ["Requests at once", "at once"],
  queued_requests: ["Requests waiting", "waiting"],
  requests_per_minute: ["Requests per minute", "a minute"],
  tokens_per_minute: ["Tokens per minute", "tokens a minute"],
  max_output_tokens: ["Tokens per reply", "tokens a reply"],
};

const MODEL_TERMS = ["tokens_per_day", "tokens_per_month", "budget_per_day", "budget_per_month", "tokens_per_minute", "requests_per_minute"];

const describeBudgets = (terms, whose) => [
  terms?.budget_per_day != null && `budget ${money(terms.budget_per_day)} a day${whose}`,
  terms?.budget_per_month != null && `budget ${money(terms.budget_per_month)} a month${whose}`,
  ...Object.keys(terms?.per_model ?? {}).map((glob) => `limits on ${glob}${whose}`),
];

export function describeTerms(terms) {
  const { models, priority, weight, expires, limits, each_user } = terms;
  const limit = ([name, [, words]]) => limits?.[name] != null && `${whole(limits[name])} ${words}`;
  const words = [
    models ? models.join(", ") || "No models" : "All models",
    priority && `priority ${priority}`,
    weight && weight !== 1 && `weight ${weight}`,
    ...Object.entries(LIMITS).map(limit),
    ...describeBudgets(terms, ""),
    terms.system && "system",
    terms.per_user && "many people",
    terms.share_cache && "shared cache",
    each_user?.tokens_per_day && `${whole(each_user.tokens_per_day)} a day each`,
    each_user?.tokens_per_month && `${whole(each_user.tokens_per_month)} a month each`,
    ...describeBudgets(each_user, " each"),
    expires && `until ${expires}`,
  ];
  return words.filter(Boolean).join(" · ");
}

const valueAt = (terms, path) => path.split(".").reduce((inner, name) => inner?.[name], terms);
const isLimit = (path) => path.includes("limits.");
const asText = (value, path) => (value === null && isLimit(path) ? "none" : [value ?? ""].flat().join(", "));

function choice(own, path, label, hint) {
  const option = ([value, text]) => el("option", { value, selected: value === asText(own[path], path) ? "" : null }, text);
  return field(label, el("select", { name: path, "data-term": "" }, [["", "Default"], ["true", "Yes"], ["false", "No"]].map(option)), hint);
}

export const cacheField = (own = {}) => choice(own, "share_cache", "One prompt cache for all", "members can then test a guess at each other's prompts");

// `own` is what the key or group sets itself. An empty field shows what then holds, by `inForce`.
export function termFields(own = {}, inForce = {}) {
  function term(path, label, attributes, hint) {
    const value = asText(valueAt(own, path), path);
    const inherited = !value && valueAt(inForce, path) != null && asText(valueAt(inForce, path), path);
    return field(label, input(path, { "data-term": "", ...attributes, value, ...(inherited && { placeholder: inherited }) }), hint);
  }
  const count = (placeholder) => ({ inputmode: "numeric", "data-count": "", placeholder });
  const budget = { type: "number", min: 0, step: "any", placeholder: "No limit" };
  const perModel = (path, label) =>
    field(
      label,
      el("textarea", { name: path, "data-term": "", rows: 2, spellcheck: "false", placeholder: "big-*: tokens_per_day=100000" }, asLines(valueAt(own, path))),
      "one on each line; a quota, a budget or a rate per minute",
    );
  const limits = (prefix, whose) =>
    Object.entries(LIMITS).map(([name, [label]]) => term(`${prefix}limits.${name}`, label + whose, count("Default")));
  const fold = (title, note, ...fields) =>
    el("details", null, el("summary", null, title), el("p", { class: "note" }, note), el("div", { class: "pair" }, fields));
  return [
    el(
      "div",
      { class: "pair" },
      term("tokens_per_day", "Tokens per day", count("No limit")),
      term("tokens_per_month", "Tokens per month", count("No limit")),
      term("budget_per_day", "Budget per day", budget),
      term("budget_per_month", "Budget per month", budget),
      term("priority", "Priority", { type: "number", min: -100, max: 100, placeholder: 0 }),
      term("expires", "Last day", { type: "date" }, "UTC"),
    ),
    term("models", "Models", { placeholder: "All" }, "separated by commas; * works"),
    fold(
      "Limits and share",
      "An empty limit takes the server's own. Write none to lift it.",
      limits("", ""),
      perModel("per_model", "Limits for some models"),
      term("weight", "Weight", { type: "number", min: 0.001, max: 1000, step: "any", placeholder: 1 }),
      choice(own, "overflow", "May use overflow"),
      choice(own, "joined", "May use joined workers"),
      choice(own, "system", "System key"),
    ),
    fold(
      "Each person",
      "For the people behind a front end such as Open WebUI, or the members of a group.",
      choice(own, "per_user", "Used by many people"),
      term("max_users", "Most people", count("Default")),
      term("each_user.tokens_per_day", "Daily tokens each", count("No limit")),
      term("each_user.tokens_per_month", "Monthly tokens each", count("No limit")),
      term("each_user.budget_per_day", "Daily budget each", budget),
      term("each_user.budget_per_month", "Monthly budget each", budget),
      limits("each_user.", " each"),
      perModel("each_user.per_model", "Limits for some models each"),
    ),
  ];
}

// Only what was changed in the form, so that an edit undoes nobody else's.
export function changedTerms(form) {
  const changes = {};
  for (const control of form.querySelectorAll("[data-term]")) {
    const before = control.defaultValue ?? control.querySelector("[selected]")?.value ?? "";
    if (control.value.trim() === before) continue;
    const path = control.name.split(".");
    const name = path.pop();
    path.reduce((inner, part) => (inner[part] ??= {}), changes)[name] = read(control);
  }
  return changes;
}

const asLines = (perModel = {}) =>
  Object.entries(perModel).flatMap(([glob, terms]) => Object.entries(terms).map(([term, amount]) => `${glob}: ${term}=${amount}`)).join("\n");

// The lines as changes. Null removes what a line that is gone had set.
function readPerModel(name, before, after) {
  const changes = new Map();
  for (const [text, isKept] of [[before, false], [after, true]]) {
    for (const line of text.split("\n").filter((line) => line.trim())) {
      const [, glob, term, amount] = line.match(/^\s*(.*\S)\s*:\s*(\w+)\s*=\s*(\d+(?:\.\d+)?)\s*$/) ?? [];
      if (!MODEL_TERMS.includes(term)) throw mistake(name, `Write each line as MODEL: TERM=NUMBER, with one of ${MODEL_TERMS.join(", ")}.`);
      changes.set(glob, { ...changes.get(glob), [term]: isKept ? Number(amount) : null });
    }
  }
  return Object.fromEntries(changes);
}

function read({ name, value, defaultValue, type, dataset }) {
  const text = value.trim();
  if (name.endsWith("per_model")) return readPerModel(name, defaultValue, text);
  if (!text) return isLimit(name) ? "default" : null;
  if (name === "models" || name === "admins") return text.split(",").map((each) => each.trim()).filter(Boolean);
  if (type === "number") return Number(text);
  if (type === "select-one") return name === "group" ? text : text === "true";
  if (!("count" in dataset)) return text;
  if (isLimit(name) && text.toLowerCase() === "none") return null;
  if (/^(\d{1,13}|\d{1,3}([, ]\d{3}){1,4})$/.test(text)) return Number(text.replace(/\D/g, ""));
  throw mistake(name, `${dataset.label} must be a whole number, such as 50000.`);
}
