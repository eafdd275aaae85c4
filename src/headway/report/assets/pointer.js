// The mouse or a finger on a chart. Plotly only draws, because it knows only the points that are drawn, cannot tell a
// click from half of a double-click, and takes over swipes.

const DOUBLE_CLICK_MILLISECONDS = 400;
const SHORTEST_DRAG = 8; // pixels

/**
 * Listen on the frame around a plot. Places are {x, y}, in pixels from the frame's corner.
 *
 * describe(place) returns the rows of the tooltip. choose(place) returns what a click there does, as a function.
 * zoom(left, right) and reset() change the range of steps.
 */
function listenToPointer(frame, { describe, choose, zoom, reset }) {
  const [tooltip, band] = [make("div", "tooltip"), make("div", "band")];
  tooltip.hidden = band.hidden = true;
  frame.append(band, tooltip);
  let pressedAt = null;
  let dragged = false;
  let pendingClick = null;

  function placeOf(event) {
    const box = frame.getBoundingClientRect();
    return { x: event.clientX - box.left, y: event.clientY - box.top };
  }

  function showTooltip(place) {
    const rows = describe(place);
    tooltip.replaceChildren(...rows);
    tooltip.hidden = !rows.length;
    const [room, width] = [frame.clientWidth, tooltip.offsetWidth];
    const beside = place.x < room / 2 ? place.x + 14 : place.x - 14 - width;
    const left = Math.max(0, Math.min(beside, room - width));
    const coversPointer = left <= place.x && place.x <= left + width;
    const top = coversPointer ? place.y + 18 : Math.min(place.y, frame.clientHeight - tooltip.offsetHeight);
    Object.assign(tooltip.style, { left: `${left}px`, top: `${top}px` });
  }

  function endDrag() {
    pressedAt = null;
    tooltip.hidden = band.hidden = true;
  }

  frame.addEventListener("pointerdown", (event) => {
    if (event.button !== 0) return;
    clearTimeout(pendingClick);
    [pressedAt, dragged] = [placeOf(event).x, false];
    frame.setPointerCapture(event.pointerId);
  });
  frame.addEventListener("pointermove", (event) => {
    const place = placeOf(event);
    dragged ||= pressedAt !== null && Math.abs(place.x - pressedAt) >= SHORTEST_DRAG;
    if (pressedAt === null || !dragged) return showTooltip(place);
    const x = Math.max(0, Math.min(place.x, frame.clientWidth));
    Object.assign(band.style, { left: `${Math.min(pressedAt, x)}px`, width: `${Math.abs(x - pressedAt)}px` });
    [band.hidden, tooltip.hidden] = [false, true];
  });
  frame.addEventListener("pointerup", (event) => {
    const { x } = placeOf(event);
    if (pressedAt !== null && Math.abs(x - pressedAt) >= SHORTEST_DRAG) zoom(Math.min(pressedAt, x), Math.max(pressedAt, x));
    else if (pressedAt !== null && !dragged) pendingClick = setTimeout(choose(placeOf(event)), DOUBLE_CLICK_MILLISECONDS);
    endDrag();
  });
  frame.addEventListener("pointercancel", endDrag); // the browser has taken a swipe for scrolling
  frame.addEventListener("pointerleave", endDrag);
  frame.addEventListener("dblclick", () => {
    clearTimeout(pendingClick);
    reset();
  });
}

/** Convert between a drawn plot's pixels and its steps and values. Plotly has no public way to. */
function scalesOf(plot) {
  const { xaxis, yaxis } = plot._fullLayout;
  return {
    stepAt: (x) => xaxis.p2l(x - xaxis._offset),
    x: (step) => xaxis._offset + xaxis.l2p(step),
    y: (value) => yaxis._offset + yaxis.l2p(value),
    top: yaxis._offset, // above this is the strip of incidents
  };
}

/** Return the index of the point that the pointer means: the nearest step, or among steps on one pixel, the nearest value. */
function pointAt(pairs, scales, place) {
  const across = (at) => Math.abs(scales.x(pairs[at][0]) - place.x);
  const nearest = least(pairs.keys(), across);
  const crowd = [...pairs.keys()].filter((at) => at === nearest || across(at) <= 1);
  return least(crowd, (at) => Math.abs(scales.y(pairs[at][1]) - place.y));
}

/** Return how many pixels the pointer is from the line through a series. */
function distanceTo(pairs, scales, place) {
  let shortest = Infinity;
  pairs.forEach((pair, at) => {
    const [[x0, y0], [x1, y1]] = [pair, pairs[at + 1] ?? pair].map(([step, value]) => [scales.x(step), scales.y(value)]);
    const along = ((place.x - x0) * (x1 - x0) + (place.y - y0) * (y1 - y0)) / ((x1 - x0) ** 2 + (y1 - y0) ** 2 || 1);
    const share = Math.max(0, Math.min(1, along));
    shortest = Math.min(shortest, Math.hypot(x0 + share * (x1 - x0) - place.x, y0 + share * (y1 - y0) - place.y));
  });
  return shortest;
}
