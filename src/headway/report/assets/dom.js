// Small helpers. Text enters the page only through `make`, which never parses it as markup.

const COLOURS = ["#2a78d6", "#e0722b", "#1f9d6b", "#8b6fd6", "#d6508c", "#c98500", "#2aa7b8", "#8a8f98"];
const MOST_MARKS = 500; // in one stretch of text
// Characters that draw nothing, or that reorder the text around them.
const INVISIBLE = /([\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\p{Surrogate}])/u;

const byId = (id) => document.getElementById(id);
const colour = (number) => COLOURS[number % COLOURS.length];
const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);
const counted = (count, noun, plural = `${noun}s`) => `${count.toLocaleString("en")} ${count === 1 ? noun : plural}`;

/** Return the first item with the lowest cost, or undefined if there are no items. */
function least(items, cost) {
  let [best, lowest] = [undefined, Infinity];
  for (const item of items) {
    const value = cost(item);
    if (best === undefined || value < lowest) [best, lowest] = [item, value];
  }
  return best;
}

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

/** Return a block with the text as it was written. An invisible character gets a mark that typed text cannot mimic. */
function verbatim(className, text) {
  const block = make("pre", className);
  text.split(INVISIBLE).forEach((piece, at) => {
    const code = piece.charCodeAt(0).toString(16).toUpperCase().padStart(4, "0");
    block.append(at % 2 ? make("span", "control", `U+${code}`) : piece);
  });
  return block;
}

/** Return the pattern that finds a text as it is, in any case. */
const patternOf = (text) => new RegExp(`(${text.replace(/[\\^$.*+?()[\]{}|/]/g, "\\$&")})`, "iu");

/** Mark where a block from `verbatim` holds a text. Only text nodes are split, so nothing becomes markup. */
function highlight(block, text) {
  for (const node of text ? [...block.childNodes] : []) {
    if (node.nodeType !== Node.TEXT_NODE) continue;
    const pieces = node.data.split(patternOf(text));
    const rest = pieces.splice(2 * MOST_MARKS).join("");
    node.replaceWith(...pieces.map((piece, at) => (at % 2 ? make("mark", "", piece) : piece)), rest);
  }
  return block;
}

function button(text, onClick) {
  const element = make("button", "", text);
  element.addEventListener("click", onClick);
  return element;
}

const tableRow = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));

function swatch(fill) {
  const element = make("span", "swatch");
  element.style.background = fill;
  return element;
}

/** Write a number with six digits (or `fewest`), or with as many more as it takes not to look like a whole number or a `rival`. */
function figure(value, rivals = [], fewest = 6) {
  if (value === null || value === undefined) return "–";
  if (Number.isInteger(value)) return String(value);
  const rounded = (number, digits) => Number(number.toPrecision(digits));
  const finest = 14; // the digits after these are the noise of arithmetic
  const others = rivals.filter((rival) => rival !== null && rounded(rival, finest) !== rounded(value, finest));
  const misleads = (digits) =>
    Number.isInteger(rounded(value, digits)) || others.some((other) => rounded(other, digits) === rounded(value, digits));
  let digits = fewest;
  while (digits < finest && misleads(digits)) digits += 1;
  return String(rounded(value, digits));
}

function duration(seconds) {
  if (seconds < 100) return `${Number(seconds.toPrecision(3))} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Redraw only what has changed, so that a live page keeps what the reader has opened or selected. */
function redraw(element, state, children) {
  const key = JSON.stringify(state);
  if (element.drawn !== key) element.replaceChildren(...children().filter(Boolean));
  element.drawn = key;
}

async function fetchJson(path) {
  const response = await fetch(path, { signal: AbortSignal.timeout(60_000) });
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}
