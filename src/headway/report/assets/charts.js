// Which charts the page has, and their drawing. All share one range of steps, and only those in view are drawn.

const HEADLINES = {
  reward: "Reward",
  teacher_kl: "KL to the teacher",
  loss: "Loss", // only where it leads: the loss of RL says little
  eval_loss: "Held-out loss",
  eval_reward: "Held-out reward",
  eval_win_rate: "Held-out win rate",
  kl: "KL to the starting model",
  length_mean: "Reply length, tokens",
  entropy: "Entropy",
  tokens_saved: "Tokens saved by the curriculum",
  skipped_solved: "Prompts skipped as solved",
  skipped_hopeless: "Prompts skipped as hopeless",
};
const INCIDENT_COLOUR = "#d0463b";
const FEW_INCIDENTS = 8; // up to this many in view also get a line across the chart
const MARK_REACH = 8; // pixels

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
    const leads = runs.map(leadOf);
    const main = Object.keys(HEADLINES).filter((name) => (name === "loss" ? leads.includes(name) : names.has(name)));
    const rewards = this.#rewardNames(names);
    const others = [...names].filter((name) => name !== "step" && !main.includes(name) && !rewards.includes(name)).sort();
    const curve = (name, title) => this.#chart(title, name, () => new Curve(name));
    this.#place("main-charts", main.map((name) => curve(name, HEADLINES[name])));
    this.#place("reward-charts", rewards.map((name) => curve(name, name)));
    this.#place("set-charts", [...evaluationSets(runs)].flatMap(([set, measures]) => this.#setCharts(set, measures)));
    this.#place("other-charts", others.map((name) => curve(name, name)));
    this.#place("time-charts", runs.map((run, number) => this.#chart(run.name, number, () => new TimeSplit(number))));
    for (const id of ["reward-charts", "set-charts"]) byId(id).parentElement.hidden = !byId(id).children.length;
    byId("mark-incidents").parentElement.hidden = !runs.some((run) => run.incidents.length);
    this.#refresh();
  }

  /** Return each reward's metric: of training, or if it has none, held out. A lone reward is already shown by the total. */
  #rewardNames(names) {
    const rewards = [...names].filter((name) => /^(eval_)?rewards\//.test(name)).map((name) => name.replace(/^eval_/, ""));
    if (new Set(rewards).size < 2) return [];
    return [...new Set(rewards)].map((name) => (names.has(name) ? name : `eval_${name}`));
  }

  #setCharts(set, measures) {
    const [name, further] = [`eval/${set}/reward`, measures.filter((measure) => measure !== "reward")];
    const reward = measures.includes("reward") && this.#chart(`${set}: reward`, name, () => new Curve(name));
    const picked = further.length > 0 && this.#chart(set, `eval/${set}/`, () => new PickedCurve(set, () => this.#refresh()));
    if (picked) picked.content.offer(further);
    return [reward, picked].filter(Boolean);
  }

  /** Keep the charts in their order, whichever metric a live run logs first. */
  #place(id, charts) {
    redraw(byId(id), charts.map((chart) => chart.id), () => charts.map(({ card }) => card));
  }

  /** Return the chart of that title and subject. It is made once. */
  #chart(title, subject, makeContent) {
    const id = JSON.stringify([title, subject]);
    if (!this.#charts.has(id)) this.#add(id, title, makeContent());
    return this.#charts.get(id);
  }

  #add(id, title, content) {
    const plot = make("div", "plot");
    const frame = make("div", "frame", plot);
    const card = make("div", "card", make("div", "heading", make("h3", "", title), content.control), content.legend, frame);
    const chart = { id, card, plot, content, marks: [], forks: [] };
    plot.setAttribute("role", "img");
    plot.setAttribute("aria-label", `${title}, by step`);
    this.#charts.set(id, chart);
    this.#watcher.observe(plot);
    this.#resizer.observe(plot);
    listenToPointer(frame, {
      describe: (place) => {
        const found = this.#read(chart, place);
        return found ? [make("div", "dim", `step ${found.target.step}`), ...found.rows, ...this.#forkRows(chart, place)] : [];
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

  #forkRows({ plot, forks }, place) {
    return forks.filter(({ step }) => Math.abs(scalesOf(plot).x(step) - place.x) <= MARK_REACH)
      .map(({ run }) => make("div", "", swatch(colour(run)), `${this.#runs[run].name}: ${forkText(this.#runs[run].fork)}`));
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
    const forks = this.#runs.flatMap(({ fork }, run) => (fork ? [{ run, step: fork.step }] : []));
    const first = Math.min(...this.#runs.map(firstStep));
    const last = [...this.#runs, ...marks].reduce((most, { step }) => Math.max(most, step), first + 1);
    const margin = 0.5 + (last - first) / 100;
    const range = this.#zoomed ?? [first - margin, last + margin];
    const marked = byId("mark-incidents").checked ? marks.filter(({ step }) => step >= range[0] && step <= range[1]) : [];
    for (const chart of due) {
      const { plot, content } = chart;
      chart.marks = marked.filter(({ run }) => content.shows(run));
      chart.forks = forks.filter(({ run, step }) => content.shows(run) && step >= range[0] && step <= range[1]);
      [plot.stale, plot.drawnWidth] = [false, plot.clientWidth];
      const traces = [...content.traces(this.#runs, range), ...this.#incidentTraces(chart.marks, range)];
      Plotly.react(plot, traces, { ...this.#layout(plot, range), ...this.#forkMarkers(chart.forks, range) }, { staticPlot: true });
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

  /** Plotly reads a label as markup, so the parent's name is left to the tooltip and the run's card. */
  #forkMarkers(forks, [low, high]) {
    const line = ({ run, step }) =>
      ({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: colour(run), width: 1.5, dash: "dash" } });
    const label = ({ run, step }) => ({
      text: "fork", x: step, xanchor: step > (low + high) / 2 ? "right" : "left", yref: "paper", y: 1, yanchor: "top",
      showarrow: false, font: { color: colour(run) },
    });
    return { shapes: forks.map(line), annotations: forks.map(label) };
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
