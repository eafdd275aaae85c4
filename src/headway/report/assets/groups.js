// The browser for groups: one prompt, and its replies side by side, best first.

function messageView(message, labelled) {
  const calls = message.calls.map((call) => make("pre", "call", `${call.name}(${call.arguments})`));
  const role = labelled ? make("div", "role", message.role) : null;
  return make("div", message.role === "tool" ? "tool" : "", role, make("pre", "", message.text), ...calls);
}

function episodeView(episode, mean) {
  const gain = episode.reward === null ? 0 : episode.reward - mean;
  const standing = Math.abs(gain) > 1e-9 ? make("span", gain > 0 ? "good" : "bad", ` ${gain > 0 ? "+" : "−"}${figure(Math.abs(gain))} on the mean`) : null;
  const parts = Object.entries(episode.rewards).map(([name, value]) => `${name} ${figure(value)}`);
  const facts = [...(parts.length > 1 ? parts : []), `${episode.tokens} tokens`, ...(episode.finish === "length" ? ["cut off"] : [])];
  const extras = Object.entries(episode.extras).map(([name, text]) =>
    make("div", "extra", make("div", "role", name === "judge" ? "the judge's reason" : name), make("pre", "", text)));
  return make(
    "div", "card episode",
    make("div", "", make("span", "hint", "reward "), make("b", "", figure(episode.reward)), standing, make("div", "hint", facts.join(" · "))),
    episode.failure && make("pre", "bad", episode.failure),
    make("div", "messages", ...episode.messages.map((message) => messageView(message, episode.messages.length > 1))),
    ...extras,
  );
}

class GroupBrowser {
  #runs = [];
  #step = null; // null follows the newest
  #found = { groups: [], total: 0 };
  #key = null;
  #live;

  constructor(live) {
    this.#live = live;
    for (const id of ["pick-run", "pick-kind"]) byId(id).addEventListener("change", () => this.#load());
    byId("pick-group").addEventListener("change", () => this.#draw());
    byId("pick-step").addEventListener("input", ({ target }) => {
      this.#step = target.value === target.max ? null : this.#steps()[target.value];
      this.#load();
    });
  }

  show(runs) {
    this.#runs = runs;
    const names = runs.map((run) => run.name);
    redraw(byId("pick-run"), names, () => names.map((name, number) => new Option(name, number)));
    byId("pick-run").parentElement.hidden = runs.length === 1;
    this.#load();
  }

  open(step, { run, kind }) {
    byId("pick-run").value = run ?? byId("pick-run").value;
    byId("pick-kind").value = kind ?? "train";
    this.#step = step;
    this.#load();
  }

  get #run() {
    return this.#runs[byId("pick-run").value];
  }

  #steps() {
    const kind = byId("pick-kind").value;
    return this.#run.kept[kind].filter((step) => this.#live || `${kind}/${step}` in this.#run.groups);
  }

  async #load() {
    const [steps, slider, kind] = [this.#steps(), byId("pick-step"), byId("pick-kind").value];
    const distance = (at) => Math.abs(steps[at] - (this.#step ?? steps.at(-1)));
    const at = steps.reduce((best, _, other) => (distance(other) < distance(best) ? other : best), 0);
    slider.max = Math.max(0, steps.length - 1);
    slider.value = at;
    byId("step-shown").value = steps[at] ?? "–";
    const key = `${byId("pick-run").value}/${kind}/${steps[at]}`;
    if (key === this.#key) return;
    this.#key = key;
    let found = { groups: [], total: 0, problem: "This run has kept no such replies." };
    if (steps.length) found = this.#live ? await this.#fetch(key) : this.#run.groups[`${kind}/${steps[at]}`];
    if (key !== this.#key) return; // a later choice has overtaken this one
    this.#found = found;
    const [picker, missing] = [byId("pick-group"), this.#run.kept[kind].length - steps.length];
    const chosen = Math.min(Math.max(picker.selectedIndex, 0), found.groups.length - 1);
    picker.replaceChildren(...found.groups.map((group, number) => new Option(`${number + 1}. ${group.prompt.at(-1)?.text.slice(-60) ?? ""}`)));
    picker.selectedIndex = chosen;
    byId("replies-note").textContent = [
      found.problem,
      found.total > found.groups.length && `These are the first ${found.groups.length} of ${found.total} prompts.`,
      missing > 0 && `This file leaves out the replies of ${missing} steps; “headway report --serve” has every step.`,
    ].filter(Boolean).join(" ");
    this.#draw();
  }

  async #fetch(key) {
    try {
      return await (await fetch(`groups/${key}`, { signal: AbortSignal.timeout(60_000) })).json();
    } catch {
      return { groups: [], total: 0, problem: "The server did not send this step." };
    }
  }

  #draw() {
    const group = this.#found.groups[byId("pick-group").selectedIndex];
    const prompt = group && make("div", "card messages", ...group.prompt.map((message) => messageView(message, true)));
    const episodes = (group?.episodes ?? []).toSorted((a, b) => (b.reward ?? -Number.MAX_VALUE) - (a.reward ?? -Number.MAX_VALUE));
    const rewards = episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
    byId("prompt").replaceChildren(prompt ?? "");
    byId("episodes").replaceChildren(...episodes.map((episode) => episodeView(episode, sum(rewards) / rewards.length)));
  }
}
