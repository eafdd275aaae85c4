// Arithmetic on a run's metrics. A series is a list of [step, value] pairs, in the order of their steps.

const MOST_BUCKETS = 500;
const PHASES = {
  sample_seconds: "sampling",
  score_seconds: "scoring",
  learn_seconds: "learning",
  save_seconds: "saving",
  eval_seconds: "evaluation",
};

/** Return a metric's series, leaving out steps that lack it. */
function points(run, name) {
  const table = name.startsWith("eval/") ? run.sets : run.metrics;
  return (table[name] ?? []).map((value, at) => [table.step[at], value]).filter(([, value]) => value !== null);
}

/** Return [step, low, high] for each step at which a metric of an evaluation set has an interval. */
function intervals(run, name) {
  if (!name.startsWith("eval/")) return [];
  const highs = new Map(points(run, `${name}_high`));
  return points(run, `${name}_low`).filter(([step]) => highs.has(step)).map(([step, low]) => [step, low, highs.get(step)]);
}

const intervalText = (ends) => ends.map((end) => figure(end, ends, 3)).join(" to ");

/** Return the step that a run began at. It sampled nothing for training there, but may have been evaluated. */
const firstStep = (run) => run.fork?.step ?? 0;

const forkText = ({ name, step }) => `forked from ${name} at step ${step}`;

/** Return the metric to watch: the reward, or in a run without one the KL to the teacher, or the loss. */
const leadOf = (run) => ["reward", "teacher_kl", "loss"].find((name) => name in run.metrics);

/** Return the metrics with newer lines added. Either side may lack a metric that the other has. */
function extended(metrics, more) {
  const column = (table, name) => table[name] ?? table.step.map(() => null);
  const names = Object.keys({ ...metrics, ...more });
  return Object.fromEntries(names.map((name) => [name, column(metrics, name).concat(column(more, name))]));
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
  const size = Math.ceil(items.length / MOST_BUCKETS);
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

/** Return the points inside a range of steps, and one more on each side, so that the line reaches the chart's edges. */
function visible(pairs, [low, high]) {
  return pairs.filter(([step], at) => (pairs[at + 1]?.[0] ?? step) >= low && (pairs[at - 1]?.[0] ?? step) <= high);
}

/** Return the seconds of each phase, and of whatever else a step took, step by step. */
function phasesOf(run) {
  const column = (name) => run.metrics.step.map((_, at) => run.metrics[name]?.[at] ?? 0);
  const split = Object.fromEntries(Object.entries(PHASES).map(([name, title]) => [title, column(name)]));
  const known = (at) => split.sampling[at] + split.scoring[at] + split.learning[at] + split.saving[at];
  return { ...split, other: column("seconds").map((seconds, at) => Math.max(0, seconds - known(at))) };
}
