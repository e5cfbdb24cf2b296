// The chat box. Each reply has a websocket of its own, since closing it is how a request is cancelled.

import { byId, el, patch, showMessage } from "./dom.js";
import { roughly } from "./format.js";

export function startChat(url, savedKey) {
  const [log, prompt, send] = ["log", "prompt", "send"].map(byId);
  const greeting = byId("greeting");
  let history = [];
  let stop = null;

  function ask(content) {
    const question = el("p", { class: "message user" }, content);
    const answer = el("p", { class: "message assistant" });
    let reply = "";
    greeting.remove();
    log.append(question, answer);
    log.scrollTop = log.scrollHeight;
    prompt.value = "";
    showMessage(byId("chat-error"), "");
    setBusy(true);
    showProgress("Sending…");

    const messages = [...history, { role: "user", content }];
    const request = { messages, queue_updates: true };
    if (byId("model").value) request.model = byId("model").value;
    if (savedKey()) request["X-API-KEY"] = savedKey();
    stop = stream(url, request, {
      onPlace(position, seconds) {
        showProgress(`You are number ${position} in line. About ${roughly(seconds)} to go.`, "waiting");
      },
      onReasoning: () => showProgress("Thinking…"),
      onText(text) {
        const isFollowing = log.scrollHeight - log.scrollTop - log.clientHeight < 40;
        reply += text;
        answer.textContent = reply.trimStart();
        if (isFollowing) log.scrollTop = log.scrollHeight;
        showProgress("Generating…");
      },
      onEnd(error) {
        stop = null;
        setBusy(false);
        showProgress("");
        showMessage(byId("chat-error"), error);
        if (reply.trim()) {
          history = [...messages, { role: "assistant", content: reply }];
        } else {
          // Chat templates want turns to alternate, so an unanswered message goes back to the box.
          question.remove();
          answer.remove();
          prompt.value ||= content;
          if (!history.length) log.append(greeting);
        }
      },
    });
  }

  function setBusy(isBusy) {
    send.textContent = isBusy ? "Stop" : "Send";
    send.classList.toggle("primary", !isBusy);
    log.setAttribute("aria-busy", isBusy);
  }

  byId("ask").addEventListener("submit", (event) => {
    event.preventDefault();
    if (stop) stop();
    else if (prompt.value.trim()) ask(prompt.value.trim());
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.key === "Escape") stop?.();
    if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
    event.preventDefault();
    if (!stop) byId("ask").requestSubmit();
  });
  byId("clear").addEventListener("click", () => {
    stop?.();
    history = [];
    log.replaceChildren(greeting);
    showMessage(byId("chat-error"), "");
    prompt.focus();
  });
}

function showProgress(text, style = "") {
  patch(byId("progress"), text);
  byId("progress").className = `note ${style}`;
}

// Calls onEnd exactly once, with a message if the reply failed. Returns the way to stop it.
function stream(url, request, { onPlace, onReasoning, onText, onEnd }) {
  const socket = new WebSocket(url);
  let hasOpened = false;
  function end(error) {
    socket.onopen = socket.onmessage = socket.onclose = null;
    socket.close();
    onEnd(error);
  }
  socket.onopen = () => {
    hasOpened = true;
    socket.send(JSON.stringify(request));
  };
  socket.onmessage = ({ data }) => {
    const frame = JSON.parse(data);
    if (frame.event === "queue" && frame.position) onPlace(frame.position, frame.estimated_wait ?? 0);
    else if (frame.event === "text_stream" && frame.text) onText(frame.text);
    else if (frame.event === "reasoning_stream") onReasoning();
    else if (frame.event === "stream_end") end(frame.error);
  };
  socket.onclose = () =>
    end(hasOpened ? "The connection closed before the reply was complete." : "The server refused the connection, or is down.");
  return () => end();
}
