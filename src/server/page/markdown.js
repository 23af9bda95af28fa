// Markdown as elements. Text only ever becomes text nodes, so HTML in an answer is shown and never run.

// Deeper nesting than this is shown as it was written.
const DEEPEST = 12;
const FENCE = /^ {0,3}(`{3,}(?!.*`)|~{3,})/;
const HEADING = /^(#{1,6}) +(.*)/;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const QUOTE = /^ {0,3}> ?/;
const ITEM = /^( {0,3})([-*+]|\d{1,9}[.)]) +/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[-|: ]+$/;
// Each span has a bound, so that a marker that is never closed does not cost a search to the end of the text.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~[\]|#>!-])/,
    /(?<ticks>`{1,3})(?<code>[^`].{0,999}?)\k<ticks>/,
    /!?\[(?<label>[^\][]{0,500})\]\((?<target>(?:https?:\/\/|mailto:)[^\s)]{1,2000})\)/,
    /(?<address>https?:\/\/[^\s<>"'`]{0,2000}[\w/])/,
    /\*\*(?<strong>[^\s*].{0,999}?)\*\*/,
    /\*\*\*(?<both>[^\s*].{0,999}?)\*\*\*/,
    /~~(?<del>\S.{0,999}?)~~/,
    // Products such as 2*3*4, and names such as a_b_c, are not emphasis.
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,999}?)(?<!\s)\k<mark>(?![\w*])/,
  ].map((pattern) => pattern.source).join("|"),
  "g",
);

export function element(tag, children = [], properties = {}) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

/** The elements of a text, which may stop anywhere, as one does while it is being written. */
export function render(text) {
  return element("div", blocks(text.split(/\r?\n/), 0));
}

function blocks(lines, depth) {
  if (depth > DEEPEST) return [element("p", [lines.join("\n")])];
  const made = [];
  const reader = new Lines(lines);
  while (!reader.isDone()) {
    if (reader.peek().trim() === "") reader.next();
    else made.push((kindAt(reader) ?? paragraph)(reader, depth));
  }
  return made;
}

class Lines {
  constructor(lines) {
    this.lines = lines;
    this.position = 0;
  }

  isDone() {
    return this.position >= this.lines.length;
  }

  peek(ahead = 0) {
    return this.lines[this.position + ahead] ?? "";
  }

  next() {
    return this.lines[this.position++];
  }

  takeWhile(holds) {
    const taken = [];
    while (!this.isDone() && holds(this.peek())) taken.push(this.next());
    return taken;
  }
}

/** The function that reads the block which begins at the next line, unless that is a paragraph. */
function kindAt(reader) {
  const line = reader.peek();
  if (FENCE.test(line)) return code;
  if (HEADING.test(line)) return heading;
  if (RULE.test(line)) return rule;
  if (QUOTE.test(line)) return quote;
  if (ITEM.test(line)) return list;
  if (line.includes("|") && TABLE_RULE.test(reader.peek(1))) return table;
}

function paragraph(reader) {
  return element("p", spans(reader.takeWhile((line) => line.trim() !== "" && !kindAt(reader)).join("\n")));
}

function code(reader) {
  const [, fence] = FENCE.exec(reader.next());
  const lines = reader.takeWhile((line) => !(line.trim().startsWith(fence) && /^[`~]+$/.test(line.trim())));
  reader.next();
  return element("pre", [element("code", [lines.join("\n")])]);
}

function heading(reader) {
  const [, marks, text] = HEADING.exec(reader.next());
  return element(`h${marks.length}`, spans(text));
}

function rule(reader) {
  reader.next();
  return element("hr");
}

function quote(reader, depth) {
  const lines = reader.takeWhile((line) => QUOTE.test(line)).map((line) => line.replace(QUOTE, ""));
  return element("blockquote", blocks(lines, depth + 1));
}

function list(reader, depth) {
  const numberOf = (line) => parseInt(ITEM.exec(line)[2]);
  const start = numberOf(reader.peek());
  const items = [];
  while (kindAt(reader) === list && isNaN(numberOf(reader.peek())) === isNaN(start)) {
    const first = reader.next();
    const [marker, margin] = ITEM.exec(first);
    const indentOf = (line) => line.search(/\S|$/);
    const rest = reader.takeWhile((line) => line.trim() === "" || indentOf(line) > margin.length);
    const inner = rest.map((line) => line.slice(Math.min(indentOf(line), marker.length)));
    items.push(element("li", blocks([first.slice(marker.length), ...inner], depth + 1)));
  }
  return isNaN(start) ? element("ul", items) : element("ol", items, { start });
}

function table(reader) {
  const row = (line, tag) => {
    const cells = line.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/);
    return element("tr", cells.map((cell) => element(tag, spans(cell.trim()))));
  };
  const head = row(reader.next(), "th");
  reader.next();
  return element("table", [head, ...reader.takeWhile((line) => line.includes("|")).map((line) => row(line, "td"))]);
}

function spans(text, depth = 0) {
  if (depth > DEEPEST) return [text];
  const made = [];
  let end = 0;
  for (const match of text.matchAll(SPAN)) {
    made.push(text.slice(end, match.index), span(match.groups, depth + 1));
    end = match.index + match[0].length;
  }
  return [...made, text.slice(end)];
}

/** An image becomes a link, since loading it would tell its site about the conversation. */
function span({ escaped, code, label, target, address, strong, both, del, em }, depth) {
  const link = (href, text) => element("a", [text || href], { href, target: "_blank", rel: "noopener noreferrer" });
  if (escaped) return escaped;
  if (code) return element("code", [code]);
  if (target || address) return link(target ?? address, label);
  if (both) return element("strong", [element("em", spans(both, depth))]);
  return element(strong ? "strong" : del ? "del" : "em", spans(strong ?? del ?? em, depth));
}
