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
    "KL to the teacher": change("teacher_kl"),
    loss: leadOf(run) === "loss" && change("loss"),
    "held-out loss": change("eval_loss"),
    "held-out reward": change("eval_reward"),
    "median step": seconds.length ? duration(seconds[seconds.length >> 1]) : null,
    "time in steps": seconds.length ? duration(sum(seconds)) : null,
    incidents: String(sum(run.incidents.map((incident) => incident.count))),
  };
  const state = [make("span", run.state, run.state), ` at step ${run.step}${run.steps ? ` of ${run.steps}` : ""}`];
  const notes = [run.fork && forkText(run.fork), run.state !== "finished" && run.message].filter(Boolean);
  return make(
    "div", "card run",
    make("div", "", make("h3", "", swatch(colour(number)), run.name), ...state, ...notes.map((note) => make("div", "hint", note))),
    ...Object.entries(facts).filter(([, text]) => text).map(([name, text]) => make("dl", "", make("dt", "", name), make("dd", "", text))),
  );
}

function showSettings(runs) {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.settings)))];
  const differing = names.filter((name) => name !== "out" && new Set(runs.map((run) => run.settings[name])).size > 1);
  for (const [id, shown] of [["differing-settings", differing], ["all-settings", names]]) {
    const cells = shown.map((name) => [name, ...runs.map((run) => run.settings[name] ?? "–")]);
    redraw(byId(id), cells, () => [tableRow("th", ["setting", ...runs.map((run) => run.name)]), ...cells.map((line) => tableRow("td", line))]);
  }
  byId("differing-settings").parentElement.hidden = !differing.length;
}

/** Return a run with the server's news of it. The news leaves out what has not changed. */
function updated(run, news) {
  const [metrics, sets] = ["metrics", "sets"].map((table) => (news.from_start ? news[table] : extended(run[table], news[table])));
  const rewound = news.from_start && run.metrics.step.length > 0; // its steps will be sampled again
  return { ...run, ...news, metrics, sets, rewinds: run.rewinds + Number(rewound) };
}

function start({ live, runs: given, pictures }) {
  const browser = new GroupBrowser(live, pictures);
  const finder = new Finder(live, browser);
  const charts = new Charts((target) => browser.open(target));
  const incidents = new IncidentList((target) => browser.open(target));
  let runs = given.map((run) => ({ ...run, rewinds: 0 }));
  let drawn = null;

  function show() {
    const seen = JSON.stringify(runs.map((run) => [run.seen, run.fork]));
    redraw(byId("runs"), [seen, runs.map((run) => [run.state, run.step, run.steps, run.message])], () => runs.map(runView));
    if (seen !== drawn) {
      incidents.show(runs);
      showSettings(runs);
      showSets(runs);
      charts.show(runs);
    }
    drawn = seen;
    browser.show(runs);
    finder.show(runs);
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
  byId("smoothing").value = runs.some((run) => run.step - firstStep(run) > 100) ? 3 : 0;
  show();
  if (live) poll();
}

start(JSON.parse(byId("data").textContent));
