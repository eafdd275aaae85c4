// Small helpers. Text enters the page only through `make`, which never parses it as markup.

const COLOURS = ["#2a78d6", "#e0722b", "#1f9d6b", "#8b6fd6", "#d6508c", "#c98500", "#2aa7b8", "#8a8f98"];

const byId = (id) => document.getElementById(id);
const colour = (number) => COLOURS[number % COLOURS.length];
const sum = (values) => values.reduce((total, value) => total + (value ?? 0), 0);

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children.filter((child) => child !== null && child !== ""));
  return element;
}

function swatch(fill) {
  const element = make("span", "swatch");
  element.style.background = fill;
  return element;
}

function figure(value) {
  return value === null || value === undefined ? "–" : String(Number(value.toPrecision(3)));
}

function duration(seconds) {
  if (seconds < 100) return `${figure(seconds)} s`;
  return seconds < 6000 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

/** Redraw only what has changed, so that a live page keeps what the reader has opened or selected. */
function redraw(element, state, children) {
  const key = JSON.stringify(state);
  if (element.drawn !== key) element.replaceChildren(...children());
  element.drawn = key;
}
