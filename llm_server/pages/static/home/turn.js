// One message and its reply, as the conversation shows and stores it.

import { el, patch } from "../dom.js";
import { Markdown } from "./markdown.js";
import { describeEnding } from "./wording.js";

export class Turn {
  node = el("div", { class: "turn" });
  #markdown = new Markdown(() => this.#drawSoon());
  #isDrawDue = false;

  // `ending` is null while the reply runs. Then it has a `reason`, or a `problem` with its `status` and `request_id`.
  constructor({ question, model, text = "", thoughts = "", ending = null }) {
    Object.assign(this, { question, model, text, thoughts, ending });
  }

  toJSON() {
    const { question, model, text, thoughts } = this;
    return { question, model, text, thoughts, ending: this.ending ?? { problem: "The page was reloaded." } };
  }

  // An engine with no reasoning parser leaves the reasoning in the text.
  get #parts() {
    const [, inside = "", reply] = this.text.match(/^(?:\s*<think>([^]*?)(?:<\/think>|$))?([^]*)$/);
    return { reasoning: (this.thoughts + inside).trim(), reply: reply.replace(/^\s*\n|^ (?! )/, "") };
  }

  get reply() {
    return this.#parts.reply;
  }

  changed() {
    this.#markdown.set(this.reply, Boolean(this.ending));
    this.#drawSoon();
  }

  #drawSoon() {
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
    const { reasoning, reply } = this.#parts;
    const [note, tone] = this.ending ? describeEnding({ ending: this.ending, reply, reasoning }) : [];
    const button = (action, text) => el("button", { class: "quiet", "data-action": action }, text);
    patch(
      this.node,
      el("p", { class: "message user plain", dir: "auto", "data-key": "question" }, this.question),
      reasoning &&
        el("details", { class: "reasoning" }, el("summary", null, "Reasoning"), el("p", { class: "plain", dir: "auto" }, reasoning)),
      reply.trim() && el("div", { class: "message assistant markdown" }, this.#markdown.nodes()),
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
