// The curves and the time split. All charts share one range of steps, and only those in view are drawn.

const MOST_POINTS = 500;
const HEADLINES = {
  reward: "Reward",
  eval_reward: "Held-out reward",
  eval_win_rate: "Held-out win rate",
  kl: "KL to the starting model",
  length_mean: "Reply length, tokens",
  entropy: "Entropy",
};
const PHASES = {
  sample_seconds: "sampling",
  score_seconds: "scoring",
  learn_seconds: "learning",
  save_seconds: "saving",
  eval_seconds: "evaluation",
};

// Plotly reads a few tags in labels.
const label = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;");

/** Return [step, value] pairs, leaving out steps that lack the metric. */
function points(run, name) {
  const values = run.metrics[name] ?? [];
  return values.map((value, at) => [run.metrics.step[at], value]).filter(([, value]) => value !== null);
}

function smoothed(pairs, reach) {
  const totals = [0];
  for (const [, value] of pairs) totals.push(totals.at(-1) + value);
  return pairs.map(([step], at) => {
    const [from, to] = [Math.max(0, at - reach), Math.min(pairs.length, at + reach + 1)];
    return [step, (totals[to] - totals[from]) / (to - from)];
  });
}

function buckets(items) {
  const size = Math.ceil(items.length / MOST_POINTS);
  return Array.from({ length: size && Math.ceil(items.length / size) }, (_, at) => items.slice(at * size, (at + 1) * size));
}

/** Keep each bucket's lowest and highest point, so that no spike is lost. */
function thinned(pairs) {
  const kept = buckets(pairs).flatMap((bucket) => {
    const ranked = bucket.toSorted((a, b) => a[1] - b[1]);
    return bucket.filter((pair) => pair === ranked[0] || pair === ranked.at(-1));
  });
  return { x: kept.map((pair) => pair[0]), y: kept.map((pair) => pair[1]) };
}

/** Return the seconds of each phase, and of whatever else a step took, step by step. */
function phasesOf(run) {
  const column = (name) => run.metrics.step.map((_, at) => run.metrics[name]?.[at] ?? 0);
  const split = Object.fromEntries(Object.entries(PHASES).map(([name, title]) => [title, column(name)]));
  const counted = (at) => split.sampling[at] + split.scoring[at] + split.learning[at] + split.saving[at];
  return { ...split, other: column("seconds").map((seconds, at) => Math.max(0, seconds - counted(at))) };
}

class Charts {
  #charts = new Map();
  #range = null;
  #runs = [];
  #onPick;
  #watcher = new IntersectionObserver((entries) => {
    for (const entry of entries) entry.target.inView = entry.isIntersecting;
    this.#drawStale();
  }, { rootMargin: "400px" });

  constructor(onPick) {
    this.#onPick = onPick;
    byId("smoothing").addEventListener("input", () => this.#refresh());
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.#refresh());
  }

  show(runs) {
    this.#runs = runs;
    const names = new Set(runs.flatMap((run) => Object.keys(run.metrics)));
    const main = Object.keys(HEADLINES).filter((name) => names.has(name));
    const others = [...names].filter((name) => name !== "step" && !main.includes(name)).sort();
    for (const name of main) this.#add(`curve ${name}`, "main-charts", HEADLINES[name], () => this.#curve(name));
    for (const name of others) this.#add(`curve ${name}`, "other-charts", name, () => this.#curve(name));
    runs.forEach((run, number) => this.#add(`time ${number}`, "time-charts", run.name, (key) => this.#time(number, key)));
    this.#refresh();
  }

  #add(id, parent, title, describe) {
    if (this.#charts.has(id)) return;
    const [plot, key] = [make("div", "plot"), make("div", "legend hint")];
    plot.setAttribute("role", "img");
    plot.setAttribute("aria-label", `${title}, by step`);
    byId(parent).append(make("div", "card", make("h3", "", title), key, plot));
    this.#charts.set(id, { plot, describe: () => describe(key) });
    this.#watcher.observe(plot);
  }

  #refresh() {
    for (const chart of this.#charts.values()) chart.stale = true;
    this.#drawStale();
  }

  #drawStale() {
    for (const chart of this.#charts.values()) {
      if (!chart.stale || !chart.plot.inView) continue;
      const first = !chart.plot.on;
      chart.stale = false;
      Plotly.react(chart.plot, chart.describe(), this.#layout(), { displayModeBar: false, responsive: true, doubleClick: "autosize", showTips: false });
      if (first) this.#listen(chart.plot);
    }
  }

  #listen(plot) {
    plot.on("plotly_click", ({ points: [point] }) => this.#onPick(Math.round(point.x), point.data.meta ?? {}));
    plot.on("plotly_relayout", (change) => {
      if (change["xaxis.autorange"]) this.#range = null;
      else if ("xaxis.range[0]" in change) this.#range = [change["xaxis.range[0]"], change["xaxis.range[1]"]];
      else return;
      this.#refresh();
    });
  }

  #within = (step) => !this.#range || (step >= this.#range[0] - 1 && step <= this.#range[1] + 1);

  #curve(name) {
    const level = Number(byId("smoothing").value);
    const traces = this.#runs.flatMap((run, number) => {
      const all = points(run, name);
      const reach = Math.floor((all.length * level * level) / 1000);
      const [raw, smooth] = [all, smoothed(all, reach)].map((pairs) => thinned(pairs.filter(([step]) => this.#within(step))));
      const line = {
        ...(reach ? smooth : raw),
        name: label(run.name),
        meta: { run: number, kind: name.startsWith("eval_") ? "eval" : "train" },
        mode: raw.x.length <= 30 ? "lines+markers" : "lines",
        line: { color: colour(number), width: 2 },
        marker: { size: 5 },
        yhoverformat: ".4~g",
      };
      return reach ? [{ ...line, ...raw, mode: "lines", opacity: 0.25, hoverinfo: "skip" }, line] : [line];
    });
    return [...traces, ...this.#incidents(this.#runs)];
  }

  #time(number, key) {
    const run = this.#runs[number];
    const parts = buckets(run.metrics.step.map((_, at) => at).filter((at) => this.#within(run.metrics.step[at])));
    const split = Object.entries(phasesOf(run));
    const total = sum(split.map(([, seconds]) => sum(seconds))) || 1;
    const fill = (at) => colour(at < 5 ? at : 7);
    const shares = split.map(([title, seconds], at) =>
      make("span", "", swatch(fill(at)), `${title} ${Math.round((100 * sum(seconds)) / total)}%`));
    key.replaceChildren(...shares, make("span", "", parts[0]?.length > 1 ? `(in seconds, mean of ${parts[0].length} steps)` : "(in seconds)"));
    const shape = parts.length > 100 ? { stackgroup: "time", mode: "none", line: { shape: "hvh" } } : { type: "bar" };
    const layers = split.map(([title, seconds], at) => ({
      ...shape,
      name: title,
      meta: { run: number, kind: "train" },
      x: parts.map((part) => run.metrics.step[part[0]]),
      y: parts.map((part) => sum(part.map((index) => seconds[index])) / part.length),
      marker: { color: fill(at) },
      fillcolor: fill(at),
      yhoverformat: ".3~g",
    }));
    return [...layers, ...this.#incidents([run])];
  }

  #incidents(runs) {
    const all = runs.flatMap((run) => run.incidents.flatMap(({ kind, steps }) => steps.map((step) => [step, kind])));
    const shown = buckets(all.filter(([step]) => this.#within(step))).map(([first]) => first);
    const style = { color: "#d0463b", width: 1, dash: "dot" };
    return [
      { x: shown.flatMap(([step]) => [step, step, null]), y: shown.flatMap(() => [0, 1, null]), mode: "lines", line: style, hoverinfo: "skip" },
      { x: shown.map(([step]) => step), y: shown.map(() => 0.97), text: shown.map(([, kind]) => label(kind)), mode: "markers", marker: { color: style.color, symbol: "triangle-down", size: 8 }, hoverinfo: "text" },
    ].map((trace) => ({ ...trace, name: "incident", yaxis: "y2" }));
  }

  #layout() {
    const theme = (name) => getComputedStyle(document.documentElement).getPropertyValue(name);
    const last = Math.max(1, ...this.#runs.map((run) => run.step));
    const range = this.#range ?? [-0.5 - last / 100, last * 1.01 + 0.5];
    return {
      margin: { l: 44, r: 6, t: 8, b: 22 },
      font: { color: theme("--dim"), size: 11, family: "system-ui, sans-serif" },
      paper_bgcolor: "transparent",
      plot_bgcolor: "transparent",
      showlegend: false,
      barmode: "stack",
      hovermode: "x unified",
      hoverlabel: { bgcolor: theme("--card"), font: { color: theme("--text") } },
      xaxis: { range: [...range], showgrid: false, zeroline: false, dtick: range[1] - range[0] < 8 ? 1 : undefined },
      yaxis: { fixedrange: true, gridcolor: theme("--line"), zeroline: false, automargin: true },
      yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    };
  }
}
