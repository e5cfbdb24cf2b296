// Builds and updates the page. Text only ever becomes text nodes, so nothing from the server can be markup.

const SVG_TAGS = new Set(["svg", "rect", "line"]);

export const byId = (id) => document.getElementById(id);

export function el(tag, attributes, ...children) {
  const node = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes ?? {})) {
    if (value != null) node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat(Infinity).filter((child) => child != null && child !== false && child !== "");

// Makes `parent` hold `children`, reusing the nodes that it has, so that focus and selection outlive a refresh.
// A node with a data-key is only ever reused for the same key.
export function patch(parent, ...children) {
  const wanted = present(children).map((child) => (child instanceof Node ? child : new Text(child)));
  const kindOf = (node) => `${node.nodeName} ${node.dataset?.key ?? ""}`;
  const spare = new Map();
  for (const node of parent.childNodes) {
    if (!spare.has(kindOf(node))) spare.set(kindOf(node), []);
    spare.get(kindOf(node)).push(node);
  }
  const nodes = wanted.map((node) => update(spare.get(kindOf(node))?.shift(), node));
  const focused = document.activeElement;
  for (const node of [...spare.values()].flat()) node.remove();
  nodes.forEach((node, index) => {
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
  if (document.activeElement !== focused) refocus(focused, parent.closest("[data-live]"));
}

// If the element has gone, the region that it was in takes the focus, so that the keyboard goes on from there.
export function refocus(element, region) {
  if (!element?.isConnected) region?.setAttribute("tabindex", -1);
  (element?.isConnected ? element : region)?.focus({ preventScroll: true });
}

function update(old, node) {
  if (!old || old === node) return node;
  if (old instanceof Text) {
    if (old.data !== node.data) old.data = node.data;
  } else if (!old.isEqualNode(node)) {
    // Whether a fold is open is its reader's choice.
    for (const name of old.getAttributeNames()) if (name !== "open" && !node.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of node.attributes) old.setAttribute(name, value);
    patch(old, ...node.childNodes);
  }
  return old;
}

export function showMessage(node, text) {
  patch(node, text);
  node.hidden = !text;
}

export const pill = (text, tone = "") => el("span", { class: `pill ${tone}` }, text);

export const figure = (label, value, note) =>
  el("div", { class: "card" }, el("dt", null, label), el("dd", { class: "value" }, value), el("dd", { class: "note" }, note));

// A column is [heading, class, function of a row]. One without a heading holds buttons.
export function table(rows, keyOf, columns, whenEmpty) {
  if (!rows.length) return el("p", { class: "empty" }, whenEmpty);
  const headings = columns.map(([heading, style]) =>
    el("th", { scope: "col", class: style }, heading || el("span", { class: "unseen" }, "Actions")),
  );
  const line = (row) =>
    el("tr", { "data-key": keyOf(row) }, columns.map(([, style, cell]) => el("td", { class: style }, cell(row))));
  return el("table", null, el("thead", null, el("tr", null, headings)), el("tbody", null, rows.map(line)));
}

export function copyOnClick(button, source) {
  button.addEventListener("click", () => copy(button, source));
}

// Over plain HTTP there is no clipboard API, so `source` is selected and the text is copied the old way.
export async function copy(button, source, text = source.textContent) {
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    const fill = (event) => {
      event.clipboardData.setData("text/plain", text);
      event.preventDefault();
    };
    getSelection().selectAllChildren(source);
    document.addEventListener("copy", fill);
    isCopied = document.execCommand("copy");
    document.removeEventListener("copy", fill);
    if (isCopied) getSelection().removeAllRanges();
  }
  const label = (button.dataset.label ??= button.textContent);
  button.textContent = isCopied ? "Copied" : "Selected";
  setTimeout(() => (button.textContent = label), 1500);
}
