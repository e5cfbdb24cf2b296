// Shows a reply as Markdown. The server parses it into a tree, from which only the elements named here are built.

import { call } from "../api.js";
import { el } from "../dom.js";
import { savedKey } from "./saved.js";

const MOST_CHARACTERS = 32_000; // what api/markdown takes
const PAUSE_MS = 300;
const RETRY_MS = 2000;
const RETRIES = 3;

const AS_THEY_ARE = new Set(["em", "strong", "s", "br", "hr", "thead", "tbody", "tr", "li"]);
const OWN_DIRECTION = new Set(["p", "ul", "ol", "blockquote"]);

let line = Promise.resolve(); // a reloaded conversation sends its replies one at a time
function parse(text) {
  const answer = line.then(() => call("POST", "api/markdown", savedKey(), { text }));
  line = answer.catch(() => {});
  return answer;
}

// A text that may still grow. Only its last blocks are parsed again, and what is not yet parsed shows as it is.
export class Markdown {
  #text = "";
  #settled = []; // blocks that more text cannot change
  #settledLength = 0;
  #open = [];
  #parsedLength = 0;
  #isWhole = false;
  #isParsing = false;
  #onChange;

  constructor(onChange) {
    this.#onChange = onChange;
  }

  set(text, isWhole) {
    text = text.replace(/\r\n?/g, "\n"); // as the parser counts lines
    if (text === this.#text && isWhole === this.#isWhole) return;
    if (!text.startsWith(this.#text)) [this.#settled, this.#open, this.#settledLength, this.#parsedLength] = [[], [], 0, 0];
    [this.#text, this.#isWhole] = [text, isWhole];
    if (!this.#isParsing) this.#catchUp();
  }

  nodes() {
    const nodes = [...this.#settled, ...this.#open].map(build);
    const rest = this.#text.slice(this.#parsedLength);
    const [, sameLine, later] = nodes.length ? rest.match(/^(.*)([^]*)$/) : [null, "", rest];
    let last = nodes.at(-1);
    while (last?.lastElementChild && !last.lastElementChild.nextSibling && last.lastElementChild.tagName !== "BR") last = last.lastElementChild;
    last?.append(sameLine);
    return [...nodes, later.trim() && el("p", { class: "plain", dir: "auto" }, later.trim())];
  }

  async #catchUp() {
    this.#isParsing = true;
    for (let failures = 0, done = null; failures <= RETRIES && done !== `${this.#isWhole} ${this.#text}`; ) {
      const wanted = `${this.#isWhole} ${this.#text}`;
      try {
        if (!(await this.#parseMore())) done = wanted;
        this.#onChange();
        if (!this.#isWhole) await sleep(PAUSE_MS);
      } catch (error) {
        failures += error.status === 429 || !error.status ? 1 : Infinity;
        await sleep(RETRY_MS);
      }
    }
    this.#isParsing = false;
  }

  // Returns whether there is more that could be parsed at once.
  async #parseMore() {
    const text = this.#text;
    const fromStart = this.#isWhole && text.length <= MOST_CHARACTERS; // a link may be defined far from its use
    const start = fromStart ? 0 : this.#settledLength;
    const part = text.slice(start, start + MOST_CHARACTERS).replace(/[\ud800-\udbff]$/, "");
    const { blocks } = part.trim() ? await parse(part) : { blocks: [] };
    if (!this.#text.startsWith(text)) return false;
    const settled = Math.max(0, blocks.length - 2); // half a line can look like a new block, and then join the last
    const settledLines = settled ? blocks[settled].line : 0;
    this.#settled = [...(fromStart ? [] : this.#settled), ...blocks.slice(0, settled)];
    this.#settledLength = start + part.split("\n", settledLines).reduce((sum, { length }) => sum + length + 1, 0);
    this.#open = blocks.slice(settled);
    this.#parsedLength = start + part.trimEnd().length;
    return settled > 0 && start + MOST_CHARACTERS < text.length;
  }
}

const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));

function build(node) {
  if (typeof node === "string") return node;
  const { tag } = node;
  const children = node.children.map(build);
  if (AS_THEY_ARE.has(tag)) return el(tag, null, children);
  if (OWN_DIRECTION.has(tag)) return el(tag, { dir: directionOf(node), start: node.start }, children);
  if (/^h[1-6]$/.test(tag)) return el(`h${Math.min(6, Number(tag[1]) + 2)}`, { dir: "auto" }, children);
  if (tag === "code") return el("code", { dir: "ltr" }, children);
  if (tag === "th" || tag === "td") return el(tag, { class: node.style?.match(/right|center/)?.[0] }, children);
  if (tag === "table") return el("div", { class: "wide", dir: "auto", tabindex: 0 }, el("table", null, children));
  if (tag === "pre") return codeBlock(node.language, children.join("").replace(/\n$/, ""));
  if (tag === "a") return link(node.href, children);
  if (tag === "img") return link(node.src, `[Image${children.length ? `: ${children[0]}` : ""}]`); // loading it would tell its host
  return el("span", null, children);
}

// dir="auto" overlooks children that have a direction of their own, as the paragraphs of a list or a quotation do.
function directionOf(node) {
  if (node.tag === "p") return "auto";
  const textOf = (each) => (typeof each === "string" ? each : each.children.map(textOf).join(""));
  return el("p", { dir: "auto" }, textOf(node)).matches(":dir(rtl)") ? "rtl" : "ltr";
}

function link(address, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(address)) return el("span", null, children);
  return el("a", { href: address, title: address, target: "_blank", rel: "noopener noreferrer" }, children);
}

function codeBlock(language, code) {
  const copy = el("button", { class: "quiet", "data-action": "copyCode", "aria-label": "Copy code" }, "Copy");
  return el(
    "div",
    { class: "code", dir: "ltr" },
    el("header", null, el("small", null, language), copy),
    el("pre", { tabindex: 0 }, el("code", null, code)),
  );
}
