// Batches: how far each has come, and cancelling one.

import { byId, el, patch } from "../dom.js";
import { moment, whole } from "../format.js";
import { button, toast } from "./actions.js";
import { addressOf } from "./address.js";
import { bar, below, clientCell, clientName, link, statePill } from "./cells.js";
import { confirm } from "./dialogs.js";
import { listing } from "./listing.js";
import { admin, change } from "./calls.js";

const REFRESH_MS = 3000;
const OPEN = ["validating", "in_progress"];

// The API counts as failed the lines that never ran, because the batch was cancelled or expired.
function progress({ request_counts: { total, completed, failed }, unrun, status }) {
  const done = completed + failed - unrun;
  return [
    whole(done),
    el("small", null, ` / ${whole(total)}`),
    bar(total ? done / total : 0, ["cancelled", "cancelling", "expired", "failed"].includes(status) ? "halted" : ""),
    failed > unrun && el("small", { class: "below bad" }, `${whole(failed - unrun)} failed`),
    below(unrun && `${whole(unrun)} not run`),
  ];
}

function status(batch) {
  const problem = batch.errors?.data[0]?.message;
  return [statePill(batch.status), below(batch.hold_reason, problem, OPEN.includes(batch.status) && `expires ${moment(batch.expires_at)}`)];
}

const rowButtons = ({ id, client, status }) => [
  link("Requests", addressOf("requests", { batch: id }), `Requests of batch ${id}`),
  OPEN.includes(status) && button("Cancel", `Cancel batch ${id}`, { action: "cancelBatch", id, client }),
];

const tokensOf = (batch) => batch.usage?.total_tokens ?? 0;

const LIST = {
  noun: ["batch", "batches"],
  keyOf: (batch) => batch.id,
  columns: [
    { title: "Client", style: "name", cell: (batch) => [clientCell(batch), below(batch.id)], sortBy: clientName },
    { title: "Status", style: "name terms", cell: status, sortBy: (batch) => batch.status },
    { title: "Model", style: "name", cell: (batch) => [batch.model ?? "–", below(batch.endpoint.split("/").at(-1))], sortBy: (batch) => batch.model },
    { title: "Created", style: "nowrap", cell: (batch) => moment(batch.created_at), sortBy: (batch) => batch.created_at },
    { title: "Requests done", style: "number", cell: progress },
    { title: "Tokens", style: "number", cell: (batch) => whole(tokensOf(batch)), sortBy: tokensOf },
    { style: "actions", cell: rowButtons },
  ],
  searched: (batch) => [batch.id, batch.client, batch.model],
};

function show({ enabled, batches }, params) {
  const whenEmpty = enabled ? "No batches yet. Clients make them with OpenAI's Batch API." : "Batches are switched off on this server.";
  patch(byId("batch-list"), listing(batches, params, { ...LIST, whenEmpty }));
}

function cancelBatch({ id, client }) {
  confirm(`Cancel the batch of ${clientName({ client })}?`, "Its owner keeps the results so far.", "Cancel batch", async () => {
    await change("POST", `batches/${id}/cancel`);
    toast("The batch is being cancelled.");
  });
}

export default { load: () => admin("GET", "batches"), show, actions: { cancelBatch }, filtersItself: true, everyMs: () => REFRESH_MS };
