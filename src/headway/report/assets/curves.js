// What a chart can hold: a metric's curves, or a run's time split. Each gives traces, and says what is at a place.

/** One metric of every run, with its interval if it has one. */
class Curve {
  #series = [];

  constructor(name) {
    this.name = name;
  }

  shows = () => true;

  traces(runs, range) {
    const level = Number(byId("smoothing").value);
    const whole = runs.map((run) => {
      const [raw, interval] = [points(run, this.name), intervals(run, this.name)];
      const inherited = runs[run.fork?.parent] ? run.fork.step / Math.max(1, run.step - run.fork.step) : 0; // to be as smooth as its parent
      const reach = interval.length ? 0 : Math.floor((raw.length * (1 + inherited) * level * level) / 1000); // an interval is of the raw value
      return { raw, interval, smooth: reach ? smoothed(raw, reach) : null };
    });
    this.#series = whole.map(({ raw, interval, smooth }, number) => ({
      number,
      name: runs.length > 1 ? runs[number].name : "",
      raw: visible(raw, range),
      interval: visible(interval, range),
      smooth: smooth && visible(smooth, range),
    })).filter(({ raw }) => raw.length);
    const lines = this.#series.flatMap(({ number, raw, smooth }) => {
      const style = { mode: "lines", line: { color: colour(number), width: 2 }, marker: { size: 5 } };
      if (smooth) return [{ ...style, ...thinned(raw), opacity: 0.25 }, { ...style, ...thinned(smooth) }];
      return [{ ...style, ...thinned(raw), mode: raw.length <= 30 ? "lines+markers" : "lines" }];
    });
    const drawn = whole.map(({ raw, smooth }) => smooth ?? raw);
    const branches = runs.flatMap(({ fork }, number) => branchTraces(fork, drawn, number, range));
    return [...this.#series.flatMap(intervalTraces), ...lines, ...branches];
  }

  /** Return the tooltip's rows for a place, and the replies that a click there opens. */
  read(scales, place) {
    const distance = ({ raw, smooth }) => Math.min(distanceTo(raw, scales, place), distanceTo(smooth ?? [], scales, place));
    const chosen = least(this.#series, distance);
    if (!chosen) return null;
    const [step] = chosen.raw[pointAt(chosen.raw, scales, place)];
    const found = this.#series.map((series) => [series, series.raw.findIndex(([at]) => at === step)]).filter(([, at]) => at >= 0);
    const values = found.map(([series, at]) => series.raw[at][1]);
    const intervalOf = (series) => series.interval.find(([at]) => at === step)?.slice(1);
    const rows = found.map(([series, at]) => make(
      "div", series === chosen ? "" : "dim",
      swatch(colour(series.number)), series.name && `${series.name} `, make("b", "", figure(series.raw[at][1], values)),
      intervalOf(series) && make("span", "dim", ` (95%: ${intervalText(intervalOf(series))})`),
      series.smooth && make("span", "dim", ` (smoothed ${figure(series.smooth[at][1])})`),
    ));
    return { rows, target: { run: chosen.number, kind: /^eval[_/]/.test(this.name) ? "eval" : "train", step } };
  }
}

/** Return a band between the ends of a series' intervals. */
function intervalTraces({ number, interval }) {
  if (!interval.length) return [];
  const [low, high] = [1, 2].map((end) => thinned(interval.map((point) => [point[0], point[end]])));
  const outline = { name: "interval", mode: "lines", x: [...low.x, ...high.x.toReversed()], y: [...low.y, ...high.y.toReversed()] };
  const lone = interval.length === 1; // it has no area, so it is drawn as a bar
  return [{ ...outline, fill: "toself", fillcolor: `${colour(number)}26`, line: { color: `${colour(number)}55`, width: lone ? 6 : 0 } }];
}

/** Return the line from a parent's curve to the first point of its fork's. `drawn` has the series of every run. */
function branchTraces(fork, drawn, number, [low, high]) {
  const from = drawn[fork?.parent]?.findLast(([step]) => step <= fork.step);
  const to = drawn[number][0];
  if (!from || !to || to[0] < low || from[0] > high) return [];
  return [{ name: "branch", mode: "lines", x: [from[0], to[0]], y: [from[1], to[1]], line: { color: colour(number), width: 2 } }];
}

/** Where one run's steps spent their time. */
class TimeSplit {
  #number;
  #steps = [];
  #split = [];
  legend = make("div", "legend hint");

  constructor(number) {
    this.#number = number;
  }

  shows = (number) => number === this.#number;

  #fill = (at) => colour(at < Object.keys(PHASES).length ? at : COLOURS.length - 1);

  traces(runs, range) {
    const run = runs[this.#number];
    [this.#steps, this.#split] = [run.metrics.step, Object.entries(phasesOf(run))];
    const parts = buckets(visible(this.#steps.map((step, at) => [step, at]), range).map(([, at]) => at));
    const total = sum(this.#split.map(([, seconds]) => sum(seconds))) || 1;
    const shares = this.#split.map(([title, seconds], at) =>
      make("span", "", swatch(this.#fill(at)), `${title} ${Math.round((100 * sum(seconds)) / total)}%`));
    const unit = parts[0]?.length > 1 ? `(in seconds, mean of ${parts[0].length} steps)` : "(in seconds)";
    this.legend.replaceChildren(...shares, make("span", "", unit));
    const shape = parts.length > 100 ? { stackgroup: "time", mode: "none", line: { shape: "hvh" } } : { type: "bar" };
    return this.#split.map(([title, seconds], at) => ({
      ...shape,
      name: title,
      x: parts.map((part) => this.#steps[part[0]]),
      y: parts.map((part) => sum(part.map((index) => seconds[index])) / part.length),
      marker: { color: this.#fill(at) },
      fillcolor: this.#fill(at),
    }));
  }

  read(scales, place) {
    const index = least(this.#steps.keys(), (at) => Math.abs(scales.x(this.#steps[at]) - place.x));
    if (index === undefined) return null;
    const rows = this.#split.map(([title, seconds], at) =>
      seconds[index] > 0 && make("div", "", swatch(this.#fill(at)), `${title} `, make("b", "", duration(seconds[index]))));
    const step = this.#steps[index];
    return { rows: rows.filter(Boolean), target: { run: this.#number, kind: "train", step } };
  }
}
