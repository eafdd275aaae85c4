// The curves and the time split. All charts share one range of steps, and only those in view are drawn.

const HEADLINES = {
  reward: "Reward",
  eval_reward: "Held-out reward",
  eval_win_rate: "Held-out win rate",
  kl: "KL to the starting model",
  length_mean: "Reply length, tokens",
  entropy: "Entropy",
};
const INCIDENT_COLOUR = "#d0463b";
const FEW_INCIDENTS = 8; // up to this many in view also get a line across the chart
const MARK_REACH = 8; // pixels

/** One metric of every run. */
class Curve {
  #name;
  #series = [];

  constructor(name) {
    this.#name = name;
  }

  shows = () => true;

  traces(runs, range) {
    const level = Number(byId("smoothing").value);
    this.#series = runs.map((run, number) => {
      const all = points(run, this.#name);
      const reach = Math.floor((all.length * level * level) / 1000);
      const raw = visible(all, range);
      return { number, name: runs.length > 1 ? run.name : "", raw, smooth: reach ? visible(smoothed(all, reach), range) : null };
    }).filter(({ raw }) => raw.length);
    return this.#series.flatMap(({ number, raw, smooth }) => {
      const style = { mode: "lines", line: { color: colour(number), width: 2 }, marker: { size: 5 } };
      if (smooth) return [{ ...style, ...thinned(raw), opacity: 0.25 }, { ...style, ...thinned(smooth) }];
      return [{ ...style, ...thinned(raw), mode: raw.length <= 30 ? "lines+markers" : "lines" }];
    });
  }

  /** Return the tooltip's rows for a place, and the replies that a click there opens. */
  read(scales, place) {
    const distance = ({ raw, smooth }) => Math.min(distanceTo(raw, scales, place), distanceTo(smooth ?? [], scales, place));
    const chosen = least(this.#series, distance);
    if (!chosen) return null;
    const [step] = chosen.raw[pointAt(chosen.raw, scales, place)];
    const found = this.#series.map((series) => [series, series.raw.findIndex(([at]) => at === step)]).filter(([, at]) => at >= 0);
    const values = found.map(([series, at]) => series.raw[at][1]);
    const rows = found.map(([series, at]) => make(
      "div", series === chosen ? "" : "dim",
      swatch(colour(series.number)), series.name && `${series.name} `, make("b", "", figure(series.raw[at][1], values)),
      series.smooth && make("span", "dim", ` (smoothed ${figure(series.smooth[at][1])})`),
    ));
    return { rows, target: { run: chosen.number, kind: this.#name.startsWith("eval_") ? "eval" : "train", step } };
  }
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
    return { rows: rows.filter(Boolean), target: { run: this.#number, kind: step ? "train" : "eval", step } };
  }
}

class Charts {
  #charts = new Map();
  #zoomed = null;
  #runs = [];
  #onPick;
  #watcher = new IntersectionObserver((entries) => {
    for (const entry of entries) entry.target.inView = entry.isIntersecting;
    this.#drawStale();
  }, { rootMargin: "400px" });
  #resizer = new ResizeObserver((entries) => {
    for (const { target } of entries) target.stale ||= target.drawnWidth !== target.clientWidth;
    this.#drawStale();
  });

  /** onPick({run, kind, step}) gets a click on a curve, and onPick({run, step, cause}) one on an incident. */
  constructor(onPick) {
    this.#onPick = onPick;
    for (const id of ["smoothing", "mark-incidents"]) byId(id).addEventListener("input", () => this.#refresh());
    byId("whole-run").addEventListener("click", () => this.#zoom(null));
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#refresh());
  }

  show(runs) {
    this.#runs = runs;
    const names = new Set(runs.flatMap((run) => Object.keys(run.metrics)));
    const main = Object.keys(HEADLINES).filter((name) => names.has(name));
    const others = [...names].filter((name) => name !== "step" && !main.includes(name)).sort();
    for (const name of main) this.#add(`curve ${name}`, "main-charts", HEADLINES[name], new Curve(name));
    for (const name of others) this.#add(`curve ${name}`, "other-charts", name, new Curve(name));
    runs.forEach((run, number) => this.#add(`time ${number}`, "time-charts", run.name, new TimeSplit(number)));
    byId("mark-incidents").parentElement.hidden = !runs.some((run) => run.incidents.length);
    this.#refresh();
  }

  #add(id, parent, title, content) {
    if (this.#charts.has(id)) return;
    const plot = make("div", "plot");
    const [frame, chart] = [make("div", "frame", plot), { plot, content, marks: [] }];
    plot.setAttribute("role", "img");
    plot.setAttribute("aria-label", `${title}, by step`);
    byId(parent).append(make("div", "card", make("h3", "", title), content.legend, frame));
    this.#charts.set(id, chart);
    this.#watcher.observe(plot);
    this.#resizer.observe(plot);
    listenToPointer(frame, {
      describe: (place) => {
        const found = this.#read(chart, place);
        return found ? [make("div", "dim", `step ${found.target.step}`), ...found.rows] : [];
      },
      choose: (place) => {
        const found = this.#read(chart, place);
        return () => found && this.#onPick(found.target);
      },
      zoom: (...edges) => plot.data && this.#zoom(edges.map(scalesOf(plot).stepAt)),
      reset: () => this.#zoom(null),
    });
  }

  /** Incidents answer only in their own strip, so that none takes a click that was meant for a curve. */
  #read({ plot, content, marks }, place) {
    if (!plot.data) return null;
    const scales = scalesOf(plot);
    const across = ({ step }) => Math.abs(scales.x(step) - place.x);
    const mark = place.y < scales.top - MARK_REACH / 2 ? least(marks, across) : null;
    if (!mark || across(mark) > MARK_REACH) return content.read(scales, place);
    const here = marks.filter(({ step }) => step === mark.step);
    const rows = here.slice(0, 6).map(({ run, kind, cause }) =>
      make("div", "", swatch(this.#runs.length > 1 ? colour(run) : INCIDENT_COLOUR), `${kind} ${cause.exception}`));
    return { rows, target: least(here.filter(({ run }) => run === mark.run), ({ cause }) => cause.count) };
  }

  #zoom(range) {
    this.#zoomed = range;
    byId("whole-run").hidden = !range;
    this.#refresh();
  }

  #refresh() {
    for (const { plot } of this.#charts.values()) plot.stale = true;
    this.#drawStale();
  }

  #drawStale() {
    const due = [...this.#charts.values()].filter(({ plot }) => plot.stale && plot.inView && plot.clientWidth);
    if (!due.length) return;
    const marks = this.#runs.flatMap(({ incidents }, run) =>
      incidents.flatMap(({ kind, causes }) => causes.flatMap((cause) => cause.steps.map((step) => ({ run, step, kind, cause })))));
    const last = [...this.#runs, ...marks].reduce((most, { step }) => Math.max(most, step), 1);
    const range = this.#zoomed ?? [-0.5 - last / 100, last * 1.01 + 0.5];
    const marked = byId("mark-incidents").checked ? marks.filter(({ step }) => step >= range[0] && step <= range[1]) : [];
    for (const chart of due) {
      const { plot, content } = chart;
      chart.marks = marked.filter(({ run }) => content.shows(run));
      [plot.stale, plot.drawnWidth] = [false, plot.clientWidth];
      const traces = [...content.traces(this.#runs, range), ...this.#incidentTraces(chart.marks, range)];
      Plotly.react(plot, traces, this.#layout(plot, range), { staticPlot: true });
    }
  }

  /** Incidents are ticks above the curves, which stay readable however many there are. */
  #incidentTraces(marks, [low, high]) {
    const places = new Map(marks.map(({ step }) => [Math.round((MOST_BUCKETS * (step - low)) / (high - low)), step]));
    const steps = [...places.values()].sort((a, b) => a - b);
    const strokes = (bottom) => ({
      name: "incident", yaxis: "y2", mode: "lines",
      x: steps.flatMap((step) => [step, step, null]),
      y: steps.flatMap(() => [bottom, 1, null]),
    });
    if (!steps.length) return [];
    if (steps.length > FEW_INCIDENTS) return [{ ...strokes(0.96), line: { color: INCIDENT_COLOUR, width: 1 } }];
    return [
      { ...strokes(0), line: { color: INCIDENT_COLOUR, width: 1, dash: "dot" }, opacity: 0.5 },
      { ...strokes(0.96), line: { color: INCIDENT_COLOUR, width: 3 } },
    ];
  }

  #layout(plot, range) {
    const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
    return {
      width: plot.clientWidth,
      height: plot.clientHeight,
      margin: { l: 44, r: 6, t: 4, b: 22 },
      font: { color: theme("--dim"), size: 11, family: "system-ui, sans-serif" },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      showlegend: false,
      barmode: "stack",
      xaxis: { range: [...range], showgrid: false, zeroline: false, dtick: range[1] - range[0] < 8 ? 1 : undefined },
      yaxis: { domain: [0, 0.91], gridcolor: theme("--line"), zeroline: false, automargin: true },
      yaxis2: { domain: [0, 1], range: [0, 1], visible: false },
    };
  }
}
