// One message and its reply, as the conversation shows and stores it.

import { el, patch } from "../dom.js";
import { librariesLoaded, Markdown } from "./markdown.js";
import { describeEnding } from "./wording.js";

const OPENING = /^\s*(?:<(?:think|thinking|seed:think)>|\[THINK\]|◁think▷)/;
const CLOSING = /<\/(?:think|thinking|seed:think)>|\[\/THINK\]|◁\/think▷/;

// An engine with no reasoning parser leaves the reasoning in the text, and its template may have written the opening tag.
function splitReasoning(text, mayLackOpening) {
  const [opening = ""] = text.match(OPENING) ?? [];
  const closing = CLOSING.exec(text);
  if (!closing) return opening ? [text.slice(opening.length), ""] : ["", text];
  const [inside, reply] = [text.slice(opening.length, closing.index), text.slice(closing.index + closing[0].length)];
  const isInCode = inside.split("```").length % 2 === 0 || inside.split("\n").at(-1).split("`").length % 2 === 0;
  const isMentioned = isInCode || /[ "'(]$/.test(inside) && !/^(\n|$)/.test(reply) || inside.includes(closing[0].replace("/", ""));
  return opening || (mayLackOpening && !isMentioned) ? [inside, reply] : ["", text];
}

export class Turn {
  node = el("div", { class: "turn" });
  #markdown = new Markdown();
  #isDrawDue = false;
  #earlier = null; // the reply that is being tried again

  // `ending` is null while the reply runs. Then it has a `reason`, or a `problem` with its `status` and `request_id`.
  constructor({ question, model, text = "", thoughts = "", ending = null }) {
    Object.assign(this, { question, model, text, thoughts, ending });
    librariesLoaded.then(() => this.drawSoon());
  }

  toJSON() {
    const { question, model, text, thoughts } = this;
    return { question, ...this.#longer({ model, text, thoughts }), ending: this.ending ?? { problem: "The page was reloaded." } };
  }

  #longer(attempt) {
    const length = ({ text }) => splitReasoning(text, true)[1].trim().length;
    return this.#earlier && length(this.#earlier) > length(attempt) ? this.#earlier : attempt;
  }

  // What it has stays in view until new words come, and comes back if the new attempt breaks off sooner.
  begin(model) {
    this.#earlier = { model: this.model, text: this.text, thoughts: this.thoughts };
    Object.assign(this, { model, text: "", thoughts: "", ending: null });
  }

  end(ending) {
    const isWhole = !ending.problem && ending.reason !== "stopped" && this.reply.trim();
    if (!isWhole) Object.assign(this, this.#longer({ model: this.model, text: this.text, thoughts: this.thoughts }));
    [this.ending, this.#earlier] = [ending, null];
    this.drawSoon();
  }

  get #parts() {
    const [inside, reply] = splitReasoning(this.text, !this.thoughts);
    return { reasoning: (this.thoughts + inside).trim(), reply: reply.replace(/^\s*\n|^ (?! )/, "") };
  }

  get reply() {
    return this.#parts.reply;
  }

  drawSoon() {
    if (this.#isDrawDue) return;
    this.#isDrawDue = true;
    requestAnimationFrame(() => {
      this.#isDrawDue = false;
      const log = this.node.parentElement;
      const isFollowing = log && log.scrollHeight - log.scrollTop - log.clientHeight < 40;
      this.draw();
      if (isFollowing) log.scrollTop = log.scrollHeight;
    });
  }

  draw() {
    const { reasoning } = this.#parts;
    const reply = this.reply || splitReasoning(this.#earlier?.text ?? "", true)[1];
    const [note, tone] = this.ending ? describeEnding({ ending: this.ending, reply, reasoning }) : [];
    const button = (action, text) => el("button", { class: "quiet", "data-action": action }, text);
    patch(
      this.node,
      el("p", { class: "message user plain", dir: "auto", "data-key": "question" }, this.question),
      reasoning &&
        el("details", { class: "reasoning" }, el("summary", null, "Reasoning"), el("p", { class: "plain", dir: "auto" }, reasoning)),
      reply.trim() && this.#markdown.show(reply),
      note && el("p", { class: `ending banner ${tone}`, role: tone ? "alert" : null }, note),
      this.ending &&
        el(
          "footer",
          null,
          el("small", { class: "name" }, this.model),
          this.ending.status >= 500 && this.ending.request_id && el("small", { class: "name" }, `· request ${this.ending.request_id}`),
          reply.trim() && button("copyReply", "Copy reply"),
          note && button("retry", "Try again"),
          note && !reply.trim() && button("edit", "Edit"),
        ),
    );
  }
}
