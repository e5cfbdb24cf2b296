// The public page: the server's state, its models, and the visitor's key.

import { call, poll } from "../api.js";
import { byId, figure, patch, pill, showMessage, table } from "../dom.js";
import { rate, wait, whole } from "../format.js";
import { startChat } from "./chat.js";
import { BASE_URL, showExample } from "./connect.js";
import { chosenModel, forgetDefaultModel, showPicker } from "./picker.js";
import { save, savedKey } from "./saved.js";
import { explain } from "./wording.js";

const REFRESH_MS = 2000;
// Of the chosen model, or of the server if there is none.
const STATES = {
  ready: ["Ready", "good"],
  stopped: ["Loads on demand", "good"],
  busy: ["Busy", "warn"],
  loading: ["Loading", "warn"],
  failed: ["Cannot load", "bad"],
  down: ["Down", "bad"],
};

let isKeyFormWanted = false;

const refresh = poll(async (isNewest) => {
  try {
    const stats = await call("GET", "api/stats", savedKey());
    if (savedKey() && !stats.has_key) throw { status: 401, code: "unknown_key" };
    if (isNewest()) show(stats);
  } catch (error) {
    if (!isNewest()) return;
    if (savedKey() && error.status === 401) {
      refuseKey(error);
      save("api-key", "");
      refresh();
    } else {
      showState(error.status === 403 ? "Refused" : "Unreachable", "bad");
    }
  }
}, REFRESH_MS);

function showState(text, tone) {
  patch(byId("state"), text);
  byId("state").className = `pill ${tone}`;
}

function show(stats) {
  const lacksKey = stats.auth_required && !savedKey();
  showPicker(stats.models, lacksKey);
  showState(...STATES[stats.models.find(({ name }) => name === chosenModel())?.state ?? stats.state]);
  patch(
    byId("figures"),
    figure("Generating", whole(stats.running), "requests right now"),
    figure("In line", whole(stats.waiting), "waiting for a slot"),
    figure("Estimated wait", wait(stats.estimated_wait), "for a new request"),
    figure("Tokens per second", rate(stats.tokens_per_second), "over the last minute"),
  );
  showModels(stats.models, lacksKey);
  showExample(byId("model").value, stats.auth_required);
  byId("key-form").hidden = !lacksKey && !isKeyFormWanted;
  patch(byId("key-need"), savedKey() ? "kept until you close this tab" : lacksKey ? "this server needs one" : "optional");
  patch(byId("show-key"), savedKey() ? "Change key" : "Use a key");
}

function showModels(models, lacksKey) {
  const name = ({ name, kind, state }) => [
    name,
    kind !== "chat" && [" ", pill(kind)],
    state !== "ready" && state !== "busy" && [" ", pill(...STATES[state])],
  ];
  const columns = [
    ["Name", "name", name],
    ["Context", "number", (model) => (model.context_length ? whole(model.context_length) : "–")],
    ["In line", "number", (model) => whole(model.waiting)],
    ["Wait", "number", (model) => wait(model.estimated_wait)],
  ];
  const whyNone = lacksKey ? "Enter your API key above to see them." : "None is available yet.";
  patch(byId("models"), table(models, (model) => model.name, columns, whyNone));
}

function askForKey() {
  isKeyFormWanted = true;
  byId("key-form").hidden = false;
  byId("key").focus();
}

function refuseKey(error) {
  showMessage(byId("key-error"), explain(error, true));
  isKeyFormWanted = true;
  byId("key-form").hidden = false;
}

byId("key-form").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("key").value.trim();
  try {
    // Where a key is optional, the API takes any text as none.
    if (!(await call("GET", "api/stats", key)).has_key && key) throw { status: 401, code: "unknown_key" };
  } catch (error) {
    refuseKey(error);
    return;
  }
  save("api-key", key);
  showMessage(byId("key-error"), "");
  isKeyFormWanted = false;
  forgetDefaultModel();
  if (key) chat.keyAccepted();
  refresh();
});
byId("key").value = savedKey();
byId("show-key").addEventListener("click", askForKey);
byId("model").addEventListener("change", refresh);
call("GET", "account/api/sign-on").then(({ enabled }) => Object.assign(byId("account"), { href: "account", hidden: !enabled }), () => {});

const chat = startChat(`${BASE_URL.replace(/^http/, "ws")}/api/v1/stream`, askForKey);
refresh();
