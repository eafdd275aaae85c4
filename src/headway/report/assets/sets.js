// The evaluation sets. A set's metrics are named eval/<set>/<measure>. A breakdown may add hundreds of measures, so a
// set has two charts at most: its reward, and one whose measure the reader picks.

const PASS = /^pass@\d+$/;
const naturally = new Intl.Collator("en", { numeric: true }).compare;

/** Return the measures of each set, by its name. The ends of an interval are not measures of their own. */
function evaluationSets(runs) {
  const names = new Set(runs.flatMap((run) => Object.keys(run.sets)));
  const sets = new Map();
  for (const name of names) {
    const [, set, measure] = name.match(/^eval\/([^/]*)\/?(.*)$/s) ?? [];
    const isEnd = /_(low|high)$/.test(name) && ["", "_low", "_high"].every((end) => names.has(name.replace(/_(low|high)$/, end)));
    if (!measure || isEnd) continue;
    if (!sets.has(set)) sets.set(set, []);
    sets.get(set).push(measure);
  }
  return sets;
}

const passesAmong = (measures) => [...new Set(measures)].filter((measure) => PASS.test(measure)).sort(naturally);

/** The curve of whichever measure of a set the reader picks. It starts with pass@k for the largest k. */
class PickedCurve extends Curve {
  #set;
  #picked = null;
  control = make("select", "");

  constructor(set, onChange) {
    super("");
    this.#set = set;
    this.control.setAttribute("aria-label", `Measure of ${set}`);
    this.control.addEventListener("change", () => {
      this.#picked = this.control.value;
      this.name = `eval/${set}/${this.#picked}`;
      onChange();
    });
  }

  offer(measures) {
    const passes = passesAmong(measures);
    const all = [...passes, ...measures.filter((measure) => !PASS.test(measure)).sort(naturally)];
    redraw(this.control, all, () => all.map((measure) => new Option(measure, measure)));
    const shown = all.includes(this.#picked) ? this.#picked : passes.at(-1) ?? all[0];
    if (this.control.value !== shown) this.control.value = shown;
    this.name = `eval/${this.#set}/${shown}`;
  }
}

/** Fill the table with each set's newest evaluation. */
function showSets(runs) {
  const sets = evaluationSets(runs);
  const passes = passesAmong([...sets.values()].flat());
  const compared = (cell) => (runs.length > 1 ? [cell] : []);
  const lines = [...sets.keys()].flatMap((set) => runs.flatMap((run) => {
    const series = ["reward", ...passes].map((measure) => points(run, `eval/${set}/${measure}`));
    const step = Math.max(...series.map((pairs) => pairs.at(-1)?.[0] ?? -1));
    if (step < 0) return [];
    const atStep = (found) => found.find(([at]) => at === step);
    const [reward, ...shares] = series.map((pairs) => figure(atStep(pairs)?.[1], [], 3));
    const interval = atStep(intervals(run, `eval/${set}/reward`));
    return [[set, ...compared(run.name), String(step), reward, interval ? intervalText(interval.slice(1)) : "–", ...shares]];
  }));
  const headings = ["set", ...compared("run"), "step", "reward", "95% interval", ...passes];
  redraw(byId("set-table"), [headings, lines], () => [tableRow("th", headings), ...lines.map((line) => tableRow("td", line))]);
  byId("set-table").parentElement.hidden = !lines.length;
}
