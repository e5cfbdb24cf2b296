import { handleActions } from "./admin-actions.js";
import * as views from "./admin-views.js";
import { call, poll } from "./api.js";
import { addCharts } from "./charts.js";
import { byId, el, patch, showMessage } from "./dom.js";
import { plural, whole } from "./format.js";

const LIVE_MS = 1500;
const RECORDS_MS = 10_000;
const KEY_ITEM = "llm-server:admin-key";

const drawCharts = addCharts(byId("charts"));
const seats = new Map();
const records = { keys: [], bans: [] };

const savedKey = () => sessionStorage.getItem(KEY_ITEM);

async function admin(method, path, body) {
  try {
    return await call(method, `admin/api/${path}`, savedKey(), body);
  } catch (error) {
    if (error.status === 401) signOut("The admin key has changed. Enter the new one.");
    throw error;
  }
}

function follow(path, milliseconds, show, showFailure) {
  return poll(async (isNewest) => {
    if (!savedKey()) return;
    const [answer, error] = await admin("GET", path).then((value) => [value], (reason) => [null, reason]);
    if (!isNewest() || !savedKey()) return;
    if (error) showFailure(error.message);
    else show(answer);
  }, milliseconds);
}

// Keys and bans are in the records' Redis, which can be away while the queue's is not.
const followRecords = (name) =>
  follow(
    name,
    RECORDS_MS,
    (answer) => patch(byId(name), views[name]((records[name] = answer[name]))),
    (message) => patch(byId(name), el("p", { class: "banner bad" }, message)),
  );

const followers = [follow("overview", LIVE_MS, showOverview, showTrouble), followRecords("keys"), followRecords("bans")];
const refresh = () => followers.forEach((run) => run());

function showOverview(state) {
  const { waiting, requests } = state.queue;
  const problem = (subject) => (text) => el("p", { class: "banner" }, el("strong", null, `${subject}: `), text);
  showTrouble("");
  patch(byId("processes"), `${plural(state.fronts, "front")} · ${plural(state.daemons, "daemon")}`);
  patch(byId("problems"), [
    ...state.config_problems.map(problem("Config")),
    ...state.records_problems.map(problem("Records")),
  ]);
  patch(byId("figures"), views.figures(state));
  drawCharts(state.minutes);
  patch(byId("backends"), views.backends(state.backends, seats));
  patch(byId("queue"), views.queue(requests));
  patch(
    byId("queue-note"),
    waiting > requests.length && `Showing ${whole(requests.length)} of ${whole(waiting)}. `,
    new Set(requests.map((request) => request.model)).size > 1 && "Each model has its own line.",
  );
  patch(byId("clients"), views.clients(state.top_clients, records.bans));
}

function showTrouble(message) {
  showMessage(byId("trouble"), message && `${message} What you see may be out of date.`);
  byId("dashboard").classList.toggle("stale", Boolean(message));
}

function showPage() {
  byId("sign-in").hidden = Boolean(savedKey());
  byId("dashboard").hidden = byId("sign-out").hidden = !savedKey();
  if (savedKey()) refresh();
  else byId("admin-key").focus();
}

function signOut(reason) {
  sessionStorage.removeItem(KEY_ITEM);
  for (const dialog of document.querySelectorAll("dialog")) dialog.close();
  for (const id of ["processes", "problems", "figures", "backends", "queue", "clients", "keys", "bans"]) patch(byId(id));
  showMessage(byId("sign-in-error"), reason);
  showPage();
}

byId("sign-in").addEventListener("submit", async (event) => {
  event.preventDefault();
  const key = byId("admin-key").value.trim();
  try {
    await call("GET", "admin/api/overview", key);
  } catch (error) {
    showMessage(byId("sign-in-error"), error.status === 401 ? "This is not the admin key." : error.message);
    return;
  }
  sessionStorage.setItem(KEY_ITEM, key);
  byId("admin-key").value = "";
  showPage();
});
byId("sign-out").addEventListener("click", () => signOut(""));
handleActions(
  (method, path, body) => admin(method, path, body).finally(refresh),
  () => records.keys.length > 0,
);
showPage();
