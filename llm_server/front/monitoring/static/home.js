import { call, poll } from "./api.js";
import { startChat } from "./chat.js";
import { byId, copyOnClick, el, figure, patch, pill, showMessage, table } from "./dom.js";
import { rate, wait, whole } from "./format.js";

const REFRESH_MS = 2000;
const KEY_ITEM = "llm-server:api-key";
const BASE_URL = new URL(".", location.href).href.replace(/\/$/, "");

const savedKey = () => sessionStorage.getItem(KEY_ITEM) ?? "";

const refresh = poll(async (isNewest) => {
  try {
    const stats = await call("GET", "api/stats", savedKey());
    if (isNewest()) show(stats);
  } catch (error) {
    if (!isNewest()) return;
    if (savedKey() && error.status === 401) {
      showMessage(byId("key-error"), error.message.replace(/ Send yours.*/, ""));
      useKey("");
    } else {
      showState(error.status === 403 ? "Refused" : "Unreachable", "bad");
    }
  }
}, REFRESH_MS);

function useKey(key) {
  sessionStorage.setItem(KEY_ITEM, key);
  refresh();
}

function showState(text, tone) {
  patch(byId("state"), text);
  byId("state").className = `pill ${tone}`;
}

function show(stats) {
  if (!stats.available) showState("No model is up", "bad");
  else showState(...(stats.estimated_wait ? ["Busy", "warn"] : ["Ready", "good"]));
  patch(
    byId("figures"),
    figure("Generating", whole(stats.running), "requests right now"),
    figure("In line", whole(stats.waiting), "waiting for a slot"),
    figure("Estimated wait", wait(stats.estimated_wait), "for a new request"),
    figure("Tokens per second", rate(stats.tokens_per_second), "over the last minute"),
  );
  showModels(stats);
  patch(byId("key-need"), savedKey() ? "saved in this tab" : stats.auth_required ? "required" : "optional");
  patch(byId("example"), example(byId("model").value, stats.auth_required || savedKey()));
}

function showModels({ models, auth_required }) {
  const name = (model) => [model.name, !model.available && " ", !model.available && pill("Down", "bad")];
  const columns = [
    ["Name", "name", name],
    ["Context", "number", (model) => (model.context_length ? whole(model.context_length) : "–")],
    ["In line", "number", (model) => whole(model.waiting)],
    ["Wait", "number", (model) => wait(model.estimated_wait)],
  ];
  const whyNone = auth_required && !savedKey() ? "Enter your API key below to see them." : "None is available yet.";
  patch(byId("models"), table(models, (model) => model.name, columns, whyNone));

  const picker = byId("model");
  const chosen = picker.value;
  patch(picker, models.map(({ name }) => el("option", { "data-key": name, value: name }, name)));
  if (models.some(({ name }) => name === chosen)) picker.value = chosen;
  picker.hidden = !models.length;
}

function example(model, needsKey) {
  const forShell = (text) => text.replaceAll("'", "'\\''");
  return [
    `curl '${forShell(BASE_URL)}/v1/chat/completions' \\`,
    ...(needsKey ? ['  -H "Authorization: Bearer $KEY" \\'] : []),
    "  -H 'Content-Type: application/json' -d '{",
    ...(model ? [`  "model": ${forShell(JSON.stringify(model))},`] : []),
    `  "messages": [{"role": "user", "content": "Hi"}]}'`,
  ].join("\n");
}

byId("openai-url").textContent = `${BASE_URL}/v1`;
byId("anthropic-url").textContent = BASE_URL;
byId("key").value = savedKey();
byId("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  showMessage(byId("key-error"), "");
  useKey(byId("key").value.trim());
});
byId("model").addEventListener("change", refresh);
copyOnClick(byId("copy"), byId("example"));
startChat(`${BASE_URL.replace(/^http/, "ws")}/api/v1/stream`, savedKey);
refresh();
