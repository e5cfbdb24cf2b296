// Dialogs. Each is built when it opens and removed when it closes, so nothing lingers in the page.

import { el, refocus, showMessage } from "../dom.js";

// With `mayEscape` false, only a button closes it. Buttons with data-close do.
export function openDialog(title, content, { mayEscape = () => true, style = "" } = {}) {
  const dialog = el("dialog", { class: style, "aria-label": title }, el("div", { class: "stack" }, el("h2", null, title), content));
  const opener = document.activeElement;
  const region = opener.closest("[data-live]");
  const keepOpen = (event) => mayEscape() || event.preventDefault();
  // A browser lets `cancel` be refused only once, so the key itself is caught too.
  const catchEscape = (event) => event.key === "Escape" && keepOpen(event);
  addEventListener("keydown", catchEscape);
  dialog.addEventListener("cancel", keepOpen);
  dialog.addEventListener("click", ({ target }) => target.closest("[data-close]") && dialog.close());
  dialog.addEventListener("close", () => {
    removeEventListener("keydown", catchEscape);
    dialog.remove();
    if (document.activeElement === document.body) refocus(opener, region);
  });
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export const buttons = (...children) => el("div", { class: "buttons" }, children);

// `submit(form)` does the work. If it fails, the dialog stays open with the reason and with what was typed.
// It may return a function, which runs once the dialog has closed.
export function openForm(title, content, { yes, tone = "primary", style }, submit) {
  const problem = el("p", { class: "banner bad", role: "alert", hidden: "" });
  const [back, go] = [el("button", { type: "button", "data-close": "" }, "Go back"), el("button", { class: tone }, yes)];
  const form = el("form", { class: "stack" }, content, problem, buttons(back, go));
  const dialog = openDialog(title, form, { mayEscape: () => !go.disabled, style });

  function setBusy(isBusy) {
    form.ariaBusy = go.disabled = back.disabled = isBusy;
    go.textContent = isBusy ? "Working…" : yes;
  }
  form.addEventListener("invalid", ({ target }) => reveal(target), true);
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    showMessage(problem, "");
    for (const field of form.elements) field.ariaInvalid = null;
    setBusy(true);
    try {
      const afterwards = await submit(form);
      dialog.close();
      afterwards?.();
    } catch (error) {
      setBusy(false);
      const field = error.param && form.elements.namedItem(error.param);
      problem.className = `banner ${error.isWarning ? "" : "bad"}`;
      showMessage(problem, inOwnWords(error.message, form));
      if (field) {
        reveal(field);
        field.ariaInvalid = true;
      }
      (field || (error.isWarning ? back : go)).focus();
      if (error.isWarning) go.textContent = `${yes} anyway`;
    }
  });
}

const reveal = (field) => field.closest("details")?.setAttribute("open", "");

// The API names a field as 'tokens_per_day'. The form has a label for it.
const inOwnWords = (message, form) =>
  message.replace(/^'([\w.]+)'/, (quoted, name) => form.elements.namedItem(name)?.dataset.label ?? quoted);

export const confirm = (title, text, yes, submit) => openForm(title, el("p", null, text), { yes, tone: "danger" }, submit);

// What `submit` throws to stop at a field, or to ask for a second look.
export const mistake = (param, message) => Object.assign(new Error(message), { param });
export const warning = (message) => Object.assign(new Error(message), { isWarning: true });

// `control` is an input or a select that has a name.
export function field(label, control, hint) {
  control.dataset.label = label;
  return el("label", null, el("span", null, label, hint && [" ", el("small", null, hint)]), control);
}

export const input = (name, attributes) =>
  el("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: false, ...attributes });
