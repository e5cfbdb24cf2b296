// What a visitor is told. The API's own messages are for programmers and admins, and name settings.

import { moment, roughly } from "../format.js";

const again = ({ retry_after }) => (retry_after ? `Try again in ${roughly(retry_after)}.` : "Try again shortly.");
const TOO_LONG = "This conversation is too long for the model. Shorten your message, or start a new chat.";

const BY_CODE = {
  unknown_key: () => "This API key is not valid. Check it, or empty the box to go on without one.",
  expired_key: () => "This API key has expired. Ask the admin for a new one.",
  revoked_key: () => "This API key has been revoked. Ask the admin for a new one.",
  lapsed_key: () => "This API key has lapsed. Sign in again under Your keys to renew it.",
  no_group: () => "This API key belongs to a group that no longer exists. Tell the admin.",
  banned: () => "The admin has banned you from this server.",
  model_not_allowed: (_, hasKey) => (hasKey ? "Your key may not use this model." : "This model needs an API key."),
  model_not_found: () => "This model is not available just now. Wait for it, or choose another.",
  insufficient_quota: ({ retry_after }) =>
    // The seconds were rounded up, and took a moment to arrive.
    `Your allowance is used up. It starts again at ${moment(Math.round((Date.now() / 1000 + retry_after) / 60) * 60)}.`,
  rate_limit_exceeded: (error) => `You are sending messages too quickly. ${again(error)}`,
  queue_limit_exceeded: () => "You already have too many messages waiting. Try again when one has been answered.",
  queue_timeout: () => "The server was too busy to get to your message. Try again later.",
  no_backend: () => "The model is down. Try again later, or choose another.",
  model_load_failed: (error) => `This model could not be loaded. Choose another, or tell the admin. ${again(error)}`,
  shutting_down: () => "The server is restarting. Try again in a moment.",
  cancelled: () => "The admin stopped this reply.",
  context_length_exceeded: () => TOO_LONG,
  too_large: () => TOO_LONG,
  backend_timeout: () => "The model stopped answering.",
  slow_client: () => "Your connection was too slow to keep up.",
  connection_lost: () => "The connection to the server was lost.",
};

// `error` has the API's `status`, `code` and `message`, and maybe `retry_after` in seconds.
export function explain(error, hasKey) {
  if (Object.hasOwn(BY_CODE, error.code)) return BY_CODE[error.code](error, hasKey);
  if (!error.status) return "The server is not answering.";
  if (error.status === 401) return hasKey ? "This API key is not valid." : "This server needs an API key. Enter yours above.";
  if (error.status === 403) return "This server does not take messages from this page.";
  if (error.status === 429) return `The server is too busy just now. ${again(error)}`;
  if (error.status === 503) return `The server cannot take messages just now. ${again(error)}`;
  if (error.status >= 500) return "The model failed.";
  return `The model refused this message: ${error.message}`;
}

// The text for a `status` frame, and whether it means waiting.
export function describeStatus({ state, reason, position, estimated_wait }, hasBegun) {
  const about = estimated_wait ? ` About ${roughly(estimated_wait)} to go.` : "";
  if (state === "down") return ["The model is down. Waiting for it to come back…", true];
  if (state === "loading") return [`The model is loading.${about}`, true];
  if (state === "running") return [hasBegun ? "Generating…" : "The model is reading your message…", false];
  if (hasBegun) return ["Paused. The reply goes on as soon as there is room.", true];
  if (reason === "own_limit") return ["Waiting for one of your other requests to finish…", true];
  if (reason === "quota") return ["Waiting, because your other requests have taken what your allowance permits just now…", true];
  if (reason === "cache") return [`Waiting for room in the model's memory.${about}`, true];
  return [position ? `You are number ${position} in line.${about}` : "Waiting in line…", true];
}

// What is said under a reply that is not whole, and its tone. Nothing for one that is.
export function describeEnding({ ending, reply, reasoning }) {
  const hasText = Boolean(reply.trim());
  if (ending.problem) return [`${hasText ? "This reply is incomplete." : "Not answered."} ${ending.problem}`, "bad"];
  if (ending.reason === "stopped") return [hasText ? "You stopped this reply." : "You stopped this before it was answered.", ""];
  if (ending.reason === "length") {
    const when = hasText ? "This reply was cut off" : reasoning ? "The model was cut off while it was still reasoning" : "The reply was cut off before it began";
    return [`${when}, at the length limit.`, ""];
  }
  if (ending.reason === "content_filter") return ["The model's content filter cut this reply off.", ""];
  return hasText ? [] : ["The model sent an empty reply.", ""];
}
