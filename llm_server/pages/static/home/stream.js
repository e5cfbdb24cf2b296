// One reply over a websocket of its own, since closing that is how a request is cancelled.

import { call } from "../api.js";

// The server sends a frame twice a second, once it has found the model. That alone may take half a minute.
const FIRST_FRAME_MS = 45_000;
const SILENCE_MS = 8000;

// Calls onEnd exactly once: with {reason} or {error}. Returns the way to stop the reply.
export function stream(url, request, key, { onStatus, onReasoning, onText, onEnd }) {
  const socket = new WebSocket(url);
  const lost = () => end({ error: { code: "connection_lost" } });
  let watchdog = setTimeout(lost, SILENCE_MS);
  let hasEnded = false;

  function expectFrame(milliseconds) {
    clearTimeout(watchdog);
    watchdog = setTimeout(lost, milliseconds);
  }
  function end(ending) {
    if (hasEnded) return;
    hasEnded = true;
    clearTimeout(watchdog);
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
    onEnd(ending);
  }

  // A browser keeps a refused handshake's reason to itself, so a plain request finds it out.
  socket.onclose = () => call("GET", "v1/models", key).then(lost, (error) => end({ error }));
  socket.onopen = () => {
    socket.onclose = lost;
    socket.send(JSON.stringify({ ...request, status_updates: true, "X-API-KEY": key || undefined }));
    expectFrame(FIRST_FRAME_MS);
  };
  socket.onmessage = ({ data }) => {
    const frame = JSON.parse(data);
    expectFrame(SILENCE_MS);
    if (frame.event === "status") onStatus(frame);
    else if (frame.event === "text_stream") onText(frame.text);
    else if (frame.event === "reasoning_stream") onReasoning(frame.text);
    else if (frame.event === "stream_end" && frame.error) end({ error: { ...frame, message: frame.error } });
    else if (frame.event === "stream_end") end({ reason: frame.finish_reason });
  };
  return () => end({ reason: "stopped" });
}
