// The conversation: sending, stopping, and keeping it through a reload.

import { byId, copy, el, patch } from "../dom.js";
import { chosenModel, keepModel } from "./picker.js";
import { load, save, savedKey } from "./saved.js";
import { stream } from "./stream.js";
import { Turn } from "./turn.js";
import { describeStatus, explain } from "./wording.js";

export function startChat(url, askForKey) {
  const [log, prompt] = ["log", "prompt"].map(byId);
  const greeting = el("p", { class: "empty" }, "Ask something. If every slot is busy, you will see your place in line.");
  let turns = JSON.parse(load("conversation") || "[]").map((stored) => new Turn(stored));
  let stop = null;

  function setTurns(changed) {
    turns = changed;
    for (const turn of turns) turn.draw();
    log.replaceChildren(...(turns.length ? turns.map((turn) => turn.node) : [greeting]));
    log.scrollTop = log.scrollHeight;
    store();
  }

  function store() {
    save("draft", prompt.value);
    if (!save("conversation", JSON.stringify(turns))) showProgress("This conversation will not outlast a reload.", true);
  }

  // The model sees the turns before this one, which may be an old one that is tried again.
  function ask(turn) {
    // Chat templates want turns to alternate, so the model does not see a message that it never answered.
    const messages = turns
      .slice(0, turns.indexOf(turn))
      .filter(({ reply }) => reply.trim())
      .flatMap(({ question, reply }) => [{ role: "user", content: question }, { role: "assistant", content: reply }]);
    const [key, countdown] = [savedKey(), new Countdown()];
    const grow = (field) => (text) => {
      turn[field] += text;
      turn.drawSoon();
      showProgress(turn.reply.trim() ? "Generating…" : "Thinking…");
    };
    turn.begin(chosenModel());
    keepModel();
    setBusy(true);
    turn.draw();
    store();
    stop = stream(url, { model: turn.model || undefined, messages: [...messages, { role: "user", content: turn.question }] }, key, {
      onStatus: (status) => showProgress(...describeStatus(countdown.follow(status), Boolean(turn.text || turn.thoughts))),
      onReasoning: grow("thoughts"),
      onText: grow("text"),
      onEnd({ reason, error }) {
        stop = null;
        const { status, code, request_id } = error ?? {};
        turn.end(error ? { problem: explain(error, key), status, code, request_id } : { reason });
        setBusy(false);
        store();
        if (status === 401) askForKey();
      },
    });
  }

  function setBusy(isBusy) {
    if (document.activeElement === byId(isBusy ? "send" : "stop")) prompt.focus({ preventScroll: true });
    byId("send").disabled = isBusy;
    byId("stop").hidden = !isBusy;
    log.setAttribute("aria-busy", isBusy);
    showProgress(isBusy ? "Sending…" : "");
  }

  const remove = (turn) => setTurns(turns.filter((other) => other !== turn));
  const actions = {
    copyCode: (_, button) => copy(button, button.closest(".code").querySelector("code")),
    copyReply: (turn, button) => copy(button, turn.node.querySelector(".assistant"), turn.reply),
    retry(turn) {
      if (stop) return;
      prompt.focus({ preventScroll: true }); // its button goes
      ask(turn);
    },
    edit(turn) {
      prompt.value = [turn.question, prompt.value].filter(Boolean).join("\n\n");
      remove(turn);
      prompt.focus();
    },
  };

  log.addEventListener("click", ({ target, detail }) => {
    const button = target.closest("[data-action]");
    if (button && detail < 2) actions[button.dataset.action](turns.find((turn) => turn.node.contains(button)), button);
  });
  byId("ask").addEventListener("submit", (event) => {
    event.preventDefault();
    const question = prompt.value.trim();
    if (stop || !question) return;
    prompt.value = "";
    setTurns([...turns, new Turn({ question })]);
    ask(turns.at(-1));
  });
  prompt.addEventListener("keydown", (event) => {
    if (event.isComposing) return;
    if (event.key === "Escape") stop?.();
    if (event.key !== "Enter" || event.shiftKey) return;
    event.preventDefault();
    byId("ask").requestSubmit();
  });
  byId("stop").addEventListener("click", () => stop?.());
  byId("clear").addEventListener("click", () => {
    stop?.();
    setTurns([]);
    prompt.focus();
  });
  // The end of the conversation stays in view when the picker, or a phone's keyboard, takes some of its room.
  let height = log.clientHeight;
  new ResizeObserver(() => {
    log.scrollTop += Math.max(0, height - log.clientHeight);
    height = log.clientHeight;
  }).observe(log);
  addEventListener("pagehide", store);
  document.addEventListener("visibilitychange", store); // a phone may discard a hidden tab without a word

  prompt.value = load("draft");
  setTurns(turns);

  return {
    // The messages that were refused for want of a key go back to the box, and their errors go.
    keyAccepted() {
      const wantedKey = ({ ending, reply }) => !reply && (ending?.status === 401 || ending?.code === "model_not_allowed");
      turns.filter(wantedKey).reverse().forEach(actions.edit);
      prompt.focus();
    },
  };
}

// The server's estimate is an average, which may stand still. This counts it down, and withdraws it once it has passed.
class Countdown {
  #place = "";
  #due = 0;
  #estimate = 0;

  follow(status) {
    const [now, place, estimate] = [performance.now() / 1000, `${status.state} ${status.position}`, status.estimated_wait];
    if (!estimate) return status;
    if (place !== this.#place || Math.abs(estimate - this.#estimate) > 2) [this.#place, this.#due, this.#estimate] = [place, now + estimate, estimate];
    const left = this.#due - now;
    return { ...status, estimated_wait: left > -1 ? Math.max(left, 1) : null };
  }
}

function showProgress(text, isWaiting = false) {
  patch(byId("progress"), text);
  byId("progress").classList.toggle("waiting", isWaiting);
}
