// Shows a reply as Markdown. No HTML is ever parsed: the parser's tokens become the elements named here, and nothing else.

import { el, patch } from "../dom.js";
import { makeParser, surplusCells, WEB_ADDRESS } from "./syntax.js";

const AS_THEY_ARE = new Set(["em", "strong", "s", "hr", "thead", "tbody"]);
const BARE_ADDRESS = /(https?:\/\/(?:[\w#-&*+,./:;=?@~-]|\([\w%-]*\))*(?:[\w/=#-]|\([\w%-]*\)))/;

let parse = null;
let katex = null;

const loadStyles = (href) => new Promise((onload, onerror) => document.head.append(Object.assign(el("link", { rel: "stylesheet", href }), { onload, onerror })));

// Until they have come, or if this installation lacks them, replies show as they were written.
export const librariesLoaded = Promise.allSettled([
  import("../vendor/markdown-it/browser/markdown-it.esm.min.mjs").then((module) => (parse = makeParser(module.default))),
  Promise.all([import("../vendor/katex/katex.mjs"), loadStyles("static/vendor/katex/katex.min.css")]).then(([module]) => (katex = module.default)),
]);

// A text that may still grow. The blocks at its start that have not changed are not built again.
export class Markdown {
  node = el("div", { class: "message assistant markdown" });
  #sources = [];

  show(text) {
    const blocks = blocksOf(text.replace(/\r\n?/g, "\n"));
    const changed = blocks.findIndex(({ source }, index) => source !== this.#sources[index]);
    patch(this.node, blocks.map((block, index) => (changed < 0 || index < changed ? this.node.children[index] : block.build())));
    this.#sources = blocks.map(({ source }) => source);
    return this.node;
  }
}

// Each has what it depends on, and makes one element.
function blocksOf(text) {
  const lines = text.split("\n");
  try {
    return nest(parse(text)).map((node) => ({
      source: `${Boolean(katex)} ${lines.slice(...node.token.map).join("\n")}`,
      build: () => build(node, { lines }),
    }));
  } catch {
    return [{ source: text, build: () => el("p", { class: "plain", dir: "auto" }, text) }];
  }
}

function nest(tokens) {
  const open = [{ children: [] }];
  for (const token of tokens) {
    if (token.nesting < 0) open.pop();
    else open.at(-1).children.push({ token, children: token.children ? nest(token.children) : [] });
    if (token.nesting > 0) open.push(open.at(-1).children.at(-1));
  }
  return open[0].children;
}

function build(node, around) {
  const { token } = node;
  const { tag, type, content } = token;
  const inside = { ...around, isInCell: around.isInCell || /^t[hd]$/.test(tag), isInLink: around.isInLink || /^(a|img)$/.test(tag) };
  const children = node.children.map((child) => build(child, inside));
  if (type === "inline") return children;
  if (type === "math") return formula(content, token.meta.isDisplay, token.block);
  if (type === "fence" || type === "code_block") return codeBlock(token.info.trim(), content.replace(/\n$/, ""));
  if (AS_THEY_ARE.has(tag)) return el(tag, null, children);
  if (tag === "p") return el("p", { class: token.hidden ? "tight" : null, dir: token.level ? null : "auto" }, children);
  if (["ul", "ol", "blockquote"].includes(tag)) return el(tag, { dir: directionOf(node) }, children);
  if (tag === "li") return el("li", null, el("span", { class: "marker" }, markerOf(node)), el("div", null, children));
  if (/^h[1-6]$/.test(tag)) return el(`h${Math.min(6, Number(tag[1]) + 2)}`, { dir: "auto" }, children.flat().length ? children : token.markup);
  if (tag === "code") return el("code", { dir: "ltr" }, content);
  if (tag === "th" || tag === "td") return el(tag, { class: token.attrGet("style")?.match(/right|center/)?.[0] }, children);
  if (tag === "tr") return row(children, surplusCells(around.lines[token.map[0]], children.length));
  if (tag === "table") return el("div", { class: "wide", dir: "auto", tabindex: 0 }, el("table", null, children));
  if (tag === "a") return link(token.attrGet("href"), token.attrGet("title"), children);
  if (tag === "img") return link(token.attrGet("src"), null, ["[Image", content && ": ", children, "]"]); // loading it would tell its host
  return prose(content, around);
}

function prose(text, { isInCell, isInLink }) {
  const broken = isInCell ? text.replace(/<br\s*\/?>/gi, "\n") : text; // a cell has no other way to break a line
  return isInLink ? broken : broken.split(BARE_ADDRESS).map((part, index) => (index % 2 ? link(part, null, part) : part));
}

// As it was written. A browser would number the items itself, and clip a long number.
const markerOf = ({ token, children }) => (token.info || token.markup === "+" || !children.length ? token.info + token.markup : "•");

const row = (cells, surplus) => el("tr", null, cells, surplus && el("td", null, surplus));

// dir="auto" overlooks children that have a direction of their own, as nested lists do.
function directionOf(node) {
  const textOf = ({ token, children }) => (children.length ? children.map(textOf).join("") : token.content);
  return el("p", { dir: "auto" }, textOf(node)).matches(":dir(rtl)") ? "rtl" : "ltr";
}

function link(address, title, children) {
  if (!WEB_ADDRESS.test(address)) return ["[", children, "]()"]; // only an empty address gets this far
  const attributes = { href: address, title: [title, address].filter(Boolean).join("\n"), target: "_blank", rel: "noopener noreferrer" };
  return el("a", attributes, [children].flat(Infinity).length ? children : address);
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

// Drawn, or else left whole. Its key keeps `patch` from copying styles between formulas, which the page's policy forbids.
function formula(source, isDisplay, isBlock) {
  const attributes = { class: isDisplay ? "formula display" : "formula", dir: "ltr", "data-key": source };
  try {
    return el(isBlock ? "div" : "span", attributes, drawn(source, isDisplay));
  } catch {
    return el(isBlock ? "p" : "span", { class: "plain" }, source);
  }
}

function drawn(source, displayMode) {
  const marks = source.startsWith("\\begin") ? 0 : /^\$[^$]/.test(source) ? 1 : 2;
  const tex = source.slice(marks, source.length - marks).replace(/(?<!\\)%/g, "\\%"); // or it would begin a comment
  const trust = () => {
    throw new Error("It links to something, or has HTML.");
  };
  const tree = katex.__renderToDomTree(tex, { displayMode, throwOnError: true, strict: "ignore", maxSize: 20, trust });
  // The policy lets a script set a style, but not as an attribute, which is how KaTeX sizes its arrows and brackets.
  (function renameStyles({ attributes, children = [] }) {
    if (attributes?.style) attributes["data-style"] = attributes.style;
    delete attributes?.style;
    children.forEach(renameStyles);
  })(tree);
  const node = tree.toNode();
  for (const each of node.querySelectorAll("[data-style]")) each.style.cssText = each.getAttribute("data-style");
  return node;
}
