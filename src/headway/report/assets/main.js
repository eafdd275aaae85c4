// The page as a whole: each run's summary, its incidents and settings, and the live page's polling.

const POLL_MILLISECONDS = 3000;

function runView(run, number) {
  const change = (name) => {
    const pairs = points(run, name);
    return pairs.length ? [...new Set([pairs[0], pairs.at(-1)])].map(([, value]) => figure(value)).join(" → ") : null;
  };
  const seconds = points(run, "seconds").map(([, value]) => value).sort((a, b) => a - b);
  const facts = {
    reward: change("reward"),
    "held-out reward": change("eval_reward"),
    "median step": seconds.length ? duration(seconds[seconds.length >> 1]) : null,
    "time in steps": seconds.length ? duration(sum(seconds)) : null,
    incidents: String(sum(run.incidents.map((incident) => incident.count))),
  };
  const state = [make("span", run.state, run.state), ` at step ${run.step}${run.steps ? ` of ${run.steps}` : ""}`];
  return make(
    "div", "card run",
    make("div", "", make("h3", "", swatch(colour(number)), run.name), ...state, run.state === "finished" ? null : make("div", "hint", run.message)),
    ...Object.entries(facts).filter(([, text]) => text).map(([name, text]) => make("dl", "", make("dt", "", name), make("dd", "", text))),
  );
}

function incidentViews(runs) {
  const views = runs.flatMap((run, number) => run.incidents.map(({ kind, count, steps, summary, text }) => {
    const when = steps.length ? `, in step ${steps.slice(0, 5).join(", ")}${steps.length > 5 ? " and later" : ""}` : "";
    const heading = make("summary", "", runs.length > 1 ? swatch(colour(number)) : null, make("b", "", kind), ` ${count}×${when}. ${summary}`);
    return make("details", "card", heading, make("pre", "", text));
  }));
  return views.length ? views : [make("p", "hint", "None.")];
}

function settingViews(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const differing = names.filter((name) => name !== "out" && new Set(runs.map((run) => run.settings[name])).size > 1);
  const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
  const table = (shown) => make(
    "table", "",
    row("th", ["setting", ...runs.map((run) => run.name)]),
    ...shown.map((name) => row("td", [name, ...runs.map((run) => run.settings[name] ?? "–")])),
  );
  const all = make("details", "card", make("summary", "", "Every setting"), table(names));
  return differing.length ? [make("div", "card", make("h3", "", "Where the runs differ"), table(differing)), all] : [all];
}

function start({ live, runs }) {
  const browser = new GroupBrowser(live);
  const charts = new Charts((step, where) => browser.open(step, where));
  let latest = null;

  function show(now) {
    byId("runs").replaceChildren(...now.map(runView));
    redraw(byId("incident-list"), now.map((run) => run.incidents), () => incidentViews(now));
    redraw(byId("setting-tables"), now.map((run) => run.settings), () => settingViews(now));
    const moved = JSON.stringify(now.map((run) => [run.metrics.step.length, run.incidents]));
    if (moved !== latest) charts.show(now);
    latest = moved;
    browser.show(now);
  }

  async function poll() {
    try {
      if (!document.hidden) show(await (await fetch("runs", { signal: AbortSignal.timeout(60_000) })).json());
      byId("connection").textContent = "live";
    } catch {
      byId("connection").textContent = "The server does not answer; this is the last that it sent.";
    }
    setTimeout(poll, POLL_MILLISECONDS);
  }

  byId("smoothing").value = runs.some((run) => run.step > 100) ? 3 : 0;
  show(runs);
  if (live) poll();
}

start(JSON.parse(byId("data").textContent));
