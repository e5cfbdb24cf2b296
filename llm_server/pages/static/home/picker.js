// The choice of model. Only the visitor changes it: one that has gone stays chosen, and says so.

import { byId, el, patch, showMessage } from "../dom.js";
import { load, save } from "./saved.js";

let shownFirst = "";

export const chosenModel = () => load("model") || shownFirst;

// A conversation keeps its model through a reload, even if that was only the default.
export const keepModel = () => save("model", chosenModel());

// Another key may have another default.
export const forgetDefaultModel = () => (shownFirst = "");

export function showPicker(models, lacksKey) {
  const names = models.filter(({ kind }) => kind === "chat").map(({ name }) => name);
  shownFirst ||= names[0] ?? "";
  const chosen = chosenModel();
  const isGone = chosen && !names.includes(chosen);
  const option = (name) => el("option", { "data-key": name, value: name }, name);
  patch(byId("model"), (isGone ? [chosen, ...names] : names).map(option));
  if (byId("model").value !== chosen) byId("model").value = chosen;
  patch(byId("model-name"), chosen);
  byId("picker").hidden = !chosen;
  const advice = names.length ? "Wait for it, or choose another." : "It may be back soon.";
  showMessage(byId("model-note"), isGone && !lacksKey ? `${chosen} is not available just now. ${advice}` : "");
}

byId("model").addEventListener("change", () => {
  save("model", byId("model").value);
  patch(byId("model-name"), chosenModel());
});
