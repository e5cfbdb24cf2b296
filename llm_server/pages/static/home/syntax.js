// What counts as Markdown in a reply. Models also write arithmetic, code and paths in their prose, and CommonMark would
// swallow parts of those. So a mark is markup only where it can hardly be anything else, and otherwise stays as written.

const CJK = /[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\p{scx=Thai}]/u; // scripts with no space before a word
const isLetter = (character) => /[\p{L}\p{N}]/u.test(character);
const isSpaced = (character) => isLetter(character) && !CJK.test(character);
const lastWord = (text, end) => text.slice(Math.max(0, end - 80), end).split(/\s/).at(-1);

export const WEB_ADDRESS = /^(https?:\/\/|mailto:)/i;
const DEEPEST = 40;
const PIPE = "\ufdd0"; // a noncharacter. It stands for a | that does not end a table's cell

// Returns the function from a text to its tokens. That throws for a text that is nested too deeply to be read whole.
export function makeParser(MarkdownIt) {
  const parser = new MarkdownIt({ html: false, maxNesting: DEEPEST + 10 });
  // These hide `[1]: URL` lines, decode `&lt;`, drop a line's indentation, and make a heading of the line above `---`.
  parser.disable(["reference", "entity", "newline", "lheading"]);
  parser.validateLink = (address) => WEB_ADDRESS.test(address); // so `handlers[0](event)` stays
  parser.normalizeLinkText = (text) => text;
  parser.inline.State = class extends parser.inline.State {
    scanDelims(start) {
      return emphasisAt(this.src, start, this.posMax);
    }
  };
  parser.inline.ruler.at("escape", escape);
  parser.inline.ruler.before("escape", "math", inlineMath);
  parser.block.ruler.before("table", "math", blockMath, { alt: ["paragraph"] });
  guard(parser, "blockquote", (line) => /^>(\s|$|> |\*\*)/.test(line) && !line.startsWith(">>>")); // not `>= 5`
  return (text) => {
    const tokens = parser.parse(lengthenOuterFences(text).replace(/^[ >]*\|.*$/gm, keepPipes), {});
    const all = tokens.flatMap((token) => [token, ...(token.children ?? [])]);
    if (all.some(({ level }) => level > DEEPEST)) throw new RangeError("It is nested too deeply.");
    for (const token of all) token.content = token.content.replaceAll(PIPE, "|");
    return tokens;
  };
}

const lineOf = (state, line) => state.src.slice(state.bMarks[line] + state.tShift[line], state.eMarks[line]);

function guard(parser, name, isMeant) {
  const { fn, alt } = parser.block.ruler.__rules__.find((rule) => rule.name === name);
  parser.block.ruler.at(name, (state, line, ...rest) => isMeant(lineOf(state, line)) && fn(state, line, ...rest), { alt });
}

// Whether a run of *, _ or ~ may open or close emphasis.
function emphasisAt(text, start, limit) {
  const mark = text[start];
  let end = start;
  while (end < limit && text[end] === mark) end++;
  const [length, before, after] = [end - start, text[start - 1] ?? " ", end < limit ? text[end] : " "];
  const isSingle = length === 1;
  const isName = mark === "_" && !isSingle; // __init__
  const isAlone = isSingle && ["()", "[]", "{}", '""', "''", "<>"].includes(before + after); // COUNT(*)
  // Chinese has no space before a bold word. A single mark between its letters is more likely a product.
  const mayBeInsideText = mark === "*" && !isSingle;
  const startsWord = isLetter(before) ? mayBeInsideText && CJK.test(before + after) : !/[)\]}/\\.^=]/.test(before);
  const startsGlob = isSingle && /[./,)]/.test(after);
  const endsWord = !(isSpaced(after) || /[({]/.test(after) || (mark === "_" && /^\.\w/.test(text.slice(end, end + 2))));
  const endsPartOfWord = mark === "*" && lastWord(text, start).match(/(?<![\w*])(\*+)[^*]+$/)?.[1].length === length; // **A**pple
  const isBoldPhrase = mayBeInsideText && (CJK.test(before) || /[:.!?]/.test(before) || after === "(");
  const endsGlob = isSingle && /[/.]/.test(before) && /[./]/.test(after);
  const isMarkup = !isName && !isAlone;
  return {
    length,
    can_open: isMarkup && /\S/.test(after) && startsWord && !startsGlob,
    can_close: isMarkup && /\S/.test(before) && (endsWord || endsPartOfWord || isBoldPhrase) && !endsGlob,
  };
}

// A backslash goes only before what would be markup without it, and never in a path such as C:\logs\*.txt.
function escape(state, isSilent) {
  const { src, pos } = state;
  if (src[pos] !== "\\") return false;
  const [next, word] = [pos + 1 < state.posMax ? src[pos + 1] : "", lastWord(src, pos)];
  const isEscape = (/[*_`$#|~]/.test(next) && !/\\[\\\w]|^\w:$|¯/.test(word.replaceAll("\\_", ""))) || (next === "." && /^\d+$/.test(word));
  const taken = /[!-/:-@[-`{-~]/.test(next) ? `\\${next}` : "\\";
  if (!isSilent) state.pending += isEscape ? next : taken;
  state.pos += taken.length;
  return true;
}

const BODY = String.raw`((?:\\[^]|[^\\$\x60]){1,2000}?)`;
// Each has the formula, whether it stands on a line of its own, and what it must hold in order not to be prose.
const FORMULAS = [
  [new RegExp(String.raw`\$\$${BODY}\$\$(?!\d)`, "y"), true, /^\S(.*\S)?$|[\\^_=+]/s],
  [/\\\[([^`]{1,2000}?)\\\]/y, true, /^\s[^]*\s$|\\[a-z]{2}|[=^]/i], // \[1\] is a citation
  [/\\\(([^`]{1,2000}?)\\\)/y, false, /^(?!.*(\.\*|\\[dws](?![a-z])))/s], // \(.*\) is a regular expression
  [new RegExp(String.raw`\$${BODY}\$(?![\w({$])`, "y"), false, /^(?!.*\*\*)(?![\d,.]+k? [a-z]{2,} )\S(.*[^\s(*])?$|^ (\w|.*[\\^_=].*) $/],
];

function inlineMath(state, isSilent) {
  const { src, pos } = state;
  if (src[pos] !== "\\" && (src[pos] !== "$" || /[\w$]/.test(src[pos - 1] ?? ""))) return false; // R$ 12
  for (const [pattern, isDisplay, isFormula] of FORMULAS) {
    pattern.lastIndex = pos;
    const [source, formula] = pattern.exec(src) ?? [];
    if (!source || pos + source.length > state.posMax || !isFormula.test(formula)) continue;
    if (!isSilent) Object.assign(state.push("math", "", 0), { content: source, meta: { isDisplay } });
    state.pos += source.length;
    return true;
  }
  return false;
}

// A formula over several lines, any of which could pass for a list's item or a table's row.
function blockMath(state, first, limit, isSilent) {
  const [opening, environment] = lineOf(state, first).match(/^(?:\$\$|\\\[|\\begin\{(\w+\*?)\})/) ?? [];
  if (!opening || state.sCount[first] - state.blkIndent >= 4) return false;
  const closing = environment ? `\\end{${environment}}` : opening === "$$" ? "$$" : "\\]";
  for (let last = first; last < Math.min(limit, first + 200); last++) {
    const line = lineOf(state, last).slice(last === first ? opening.length : 0).trimEnd();
    if (line.includes("```") || (line.includes(closing) && line.indexOf(closing) + closing.length < line.length)) return false;
    if (!line.endsWith(closing)) continue;
    if (last === first && !environment) return false;
    if (isSilent) return true;
    const content = state.getLines(first, last + 1, state.blkIndent, false).trim();
    Object.assign(state.push("math", "", 0), { content, block: true, map: [first, last + 1], meta: { isDisplay: true } });
    state.line = last + 1;
    return true;
  }
  return false;
}

// Models leave the | in code and formulas unescaped, which would end the cell.
const keepPipes = (row) => row.replace(/`[^`]+`|\$[^\s$](?:[^$]*[^\s$|]|[^$]*\S\|)?\$(?!\w)|\\\(.+?\\\)/g, (span) =>
  span.replace(/(\\?)\|/g, (pipe, backslash) => (backslash && span[0] === "`" ? pipe : backslash + PIPE)));

// The cells of a row that its table has no columns for. The parser drops them.
export const surplusCells = (row, columns) =>
  keepPipes(row).trim().replace(/^[ >]*\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).slice(columns).join("|").replaceAll(PIPE, "|").trim();

// A model that quotes a Markdown file uses the same fence for the code blocks inside it.
function lengthenOuterFences(text) {
  const lines = text.split("\n");
  let [opening, depth, hasInner] = [-1, 0, false];
  lines.forEach((line, index) => {
    const [, language] = line.match(/^ *```([\w+#-]*)\s*$/) ?? [];
    if (language === undefined) return;
    if (!depth) [opening, depth, hasInner] = [index, 1, false];
    else if (!language) depth--;
    else if (/^```(markdown|md)\s*$/.test(lines[opening])) [depth, hasInner] = [depth + 1, true];
    if (!depth && hasInner) for (const each of [opening, index]) lines[each] = lines[each].replace("`", "``");
  });
  return lines.join("\n");
}
