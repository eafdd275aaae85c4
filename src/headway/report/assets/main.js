// The page as a whole: each run's summary, its settings, and the live page's polling.

const POLL_MILLISECONDS = 3000;

function runView(run, number) {
  const change = (name) => {
    const values = points(run, name).map(([, value]) => value);
    const ends = values.length > 1 ? [values[0], values.at(-1)] : values;
    return ends.map((value) => figure(value, ends)).join(" → ");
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

function showSettings(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const differing = names.filter((name) => name !== "out" && new Set(runs.map((run) => run.settings[name])).size > 1);
  const row = (tag, cells) => make("tr", "", ...cells.map((cell) => make(tag, "", cell)));
  for (const [id, shown] of [["differing-settings", differing], ["all-settings", names]]) {
    const cells = shown.map((name) => [name, ...runs.map((run) => run.settings[name] ?? "–")]);
    redraw(byId(id), cells, () => [row("th", ["setting", ...runs.map((run) => run.name)]), ...cells.map((line) => row("td", line))]);
  }
  byId("differing-settings").parentElement.hidden = !differing.length;
}

/** Return a run with the server's news of it. The news leaves out what has not changed. */
function updated(run, news) {
  const metrics = news.from_start ? news.metrics : extended(run.metrics, news.metrics);
  const rewound = news.from_start && run.metrics.step.length > 0; // its steps will be sampled again
  return { ...run, ...news, metrics, rewinds: run.rewinds + Number(rewound) };
}

function start({ live, runs: given, pictures }) {
  const browser = new GroupBrowser(live, pictures);
  const charts = new Charts((target) => browser.open(target));
  const incidents = new IncidentList((target) => browser.open(target));
  let runs = given.map((run) => ({ ...run, rewinds: 0 }));
  let drawn = null;

  function show() {
    const seen = runs.map((run) => run.seen).join();
    redraw(byId("runs"), [seen, runs.map((run) => [run.state, run.step, run.steps, run.message])], () => runs.map(runView));
    if (seen !== drawn) {
      incidents.show(runs);
      showSettings(runs);
      charts.show(runs);
    }
    drawn = seen;
    browser.show(runs);
  }

  async function poll() {
    try {
      if (!document.hidden) {
        const news = await fetchJson(`runs?${new URLSearchParams(runs.map((run) => ["seen", run.seen]))}`);
        runs = runs.map((run, number) => updated(run, news[number]));
        show();
        byId("connection").textContent = "live";
      }
    } catch (error) {
      byId("connection").textContent = `No news from the server (${error.message.slice(0, 200)}). This is the last that it sent.`;
    }
    setTimeout(poll, POLL_MILLISECONDS);
  }

  for (const link of document.querySelectorAll("nav a")) {
    link.addEventListener("click", (event) => {
      event.preventDefault(); // the address holds the chosen replies
      document.querySelector(link.hash).scrollIntoView();
    });
  }
  byId("smoothing").value = runs.some((run) => run.step > 100) ? 3 : 0;
  show();
  if (live) poll();
}

start(JSON.parse(byId("data").textContent));
