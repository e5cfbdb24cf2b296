// What the admin page's buttons do. Each action gets its button's data- attributes.

import { clientName } from "./admin-views.js";
import { byId, copyOnClick, patch, showMessage } from "./dom.js";

const TOAST_MS = 5000;

// `change(method, path, body)` calls the admin API and refreshes the page.
export function handleActions(change, hasKeys) {
  let toastTimer;
  function toast(text, style = "") {
    byId("toast").className = `banner ${style}`;
    patch(byId("toast"), text);
    clearTimeout(toastTimer);
    toastTimer = setTimeout(() => patch(byId("toast")), TOAST_MS);
  }

  const actions = {
    async drain({ id, url }) {
      await change("POST", `backends/${id}/drain`);
      toast(`${url} finishes its requests and takes no more.`);
    },
    async resume({ id, url }) {
      await change("POST", `backends/${id}/resume`);
      toast(`${url} takes requests again.`);
    },
    async lift({ client }) {
      await change("DELETE", `bans?client=${encodeURIComponent(client)}`);
      toast(`${clientName(client)} is no longer banned.`);
    },
    cancel({ id, client }) {
      confirm(`Cancel the request of ${clientName(client)}?`, "Its client gets an error.", "Cancel request", async () => {
        await change("POST", `requests/${id}/cancel`);
        toast("The request is cancelled.");
      });
    },
    revoke({ name }) {
      confirm(`Revoke ${name}?`, "Its open requests end now. This cannot be undone.", "Revoke key", async () => {
        await change("DELETE", `keys/${encodeURIComponent(name)}`);
        toast(`${name} is revoked.`);
      });
    },
    ban({ client = "" }) {
      openForm(byId("ban"), async () => {
        const reason = byId("ban-reason").value.trim() || undefined;
        const ban = await change("POST", "bans", { client: byId("ban-client").value.trim(), reason });
        toast(`${clientName(ban.client)} is banned.`);
      });
      byId("ban-client").value = client;
    },
    newKey() {
      byId("first-key").hidden = hasKeys();
      openForm(byId("new-key"), async () => {
        const [made] = (await change("POST", "keys", keyFromForm())).keys;
        byId("new-key").close();
        patch(byId("made-key-title"), `The key for ${made.name}`);
        patch(byId("new-key-secret"), made.key);
        byId("made-key").showModal();
      });
    },
  };

  document.addEventListener("click", async ({ target }) => {
    if (target.closest("[data-close]")) target.closest("dialog").close();
    const data = target.closest("[data-action]")?.dataset;
    try {
      if (data) await actions[data.action]({ ...data });
    } catch (error) {
      toast(error.message, "bad");
    }
  });
  byId("made-key").addEventListener("close", () => patch(byId("new-key-secret")));
  copyOnClick(byId("copy-key"), byId("new-key-secret"));
}

function confirm(title, text, yes, submit) {
  patch(byId("confirm-title"), title);
  patch(byId("confirm-text"), text);
  patch(byId("confirm-yes"), yes);
  openForm(byId("confirm"), submit);
}

// If `submit` fails, the dialog stays open with the reason and with what was typed.
function openForm(dialog, submit) {
  const [form, problem] = ["form", "[role=alert]"].map((selector) => dialog.querySelector(selector));
  let isSending = false;
  form.reset();
  showMessage(problem, "");
  form.onsubmit = async (event) => {
    event.preventDefault();
    if (isSending) return;
    isSending = true;
    try {
      await submit();
      dialog.close();
    } catch (error) {
      showMessage(problem, error.message);
    }
    isSending = false;
  };
  dialog.showModal();
}

function keyFromForm() {
  const text = (id) => byId(id).value.trim() || undefined;
  const number = (id) => text(id) && Number(text(id));
  return {
    name: text("key-name"),
    priority: number("key-priority"),
    expires: text("key-expires"),
    tokens_per_day: number("key-day"),
    tokens_per_month: number("key-month"),
    models: text("key-models")?.split(",").map((model) => model.trim()).filter(Boolean),
  };
}
