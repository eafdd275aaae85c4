// The browser for replies: which run, step and prompt are shown. The choice is kept in the address, for a reload.

const NO_GROUPS = { groups: [], total: 0 };
const KIND_WORDS = { train: "training replies", eval: "held-out replies" };

class GroupBrowser {
  #live;
  #thumbnails; // those of a file; a live page gets them with each step
  #runs = [];
  #choice = { run: 0, kind: "train", step: null, prompt: null, reply: null }; // a step of null follows the newest
  #shown = { key: null, step: undefined, found: NO_GROUPS };
  #marked = ""; // the text of the search
  #loading = null; // the step on its way

  constructor(live, thumbnails) {
    this.#thumbnails = thumbnails;
    this.#live = live;
    this.#readAddress();
    addEventListener("hashchange", () => {
      this.#readAddress();
      this.#load();
    });
    const on = (id, event, changes) => byId(id).addEventListener(event, ({ target }) => this.#choose(changes(target)));
    on("pick-run", "change", ({ value }) => ({ run: Number(value) }));
    on("pick-kind", "change", ({ value }) => ({ kind: value }));
    on("pick-step", "input", ({ value }) => ({ step: this.#steps()[value] ?? null }));
    on("pick-group", "change", ({ value }) => ({ step: this.#shown.step, prompt: Number(value) }));
    on("follow", "change", ({ checked }) => ({ step: checked ? null : this.#shown.step ?? null }));
    byId("follow").parentElement.hidden = !live;
    // Whoever touches the replies is reading them, so a newer step must not take their place.
    for (const id of ["pick-group", "prompt", "episodes"]) {
      for (const event of ["pointerdown", "focusin", "scroll"]) byId(id).addEventListener(event, () => this.#stay(), true);
    }
  }

  show(runs) {
    const first = !this.#runs.length;
    this.#runs = runs;
    const names = runs.map((run) => run.name);
    redraw(byId("pick-run"), names, () => names.map((name, number) => new Option(name, number)));
    byId("pick-run").parentElement.hidden = runs.length === 1;
    const loaded = this.#load();
    if (first && this.#choice.step !== null) loaded.then(() => byId("replies").scrollIntoView());
  }

  /** The number of the run whose replies are shown. */
  get run() {
    return this.#choice.run;
  }

  /** Bring a step's replies into view. Given the `cause` of an incident, look for the reply that it failed. */
  async open({ run, kind = "train", step, cause }) {
    const asked = (this.#choice = { ...this.#choice }); // a later choice replaces this object
    const failed = cause && (await this.#findFailure(run, step, cause));
    if (asked !== this.#choice) return;
    await this.#choose({ run, kind: step === firstStep(this.#runs[run]) ? "eval" : kind, step, ...failed });
    byId("replies").scrollIntoView();
  }

  /** Bring one reply into view, and give it the focus. */
  async openReply({ run, kind, step, prompt, reply }) {
    await this.#choose({ run, kind, step, prompt, reply });
    const card = byId("episodes").querySelector(".chosen");
    byId("replies").scrollIntoView();
    for (const part of [card ?? byId("replies-note"), card?.querySelector("mark")]) part?.scrollIntoView({ block: "nearest" });
    card?.focus({ preventScroll: true });
  }

  /** Mark a text in the replies that are shown, now and later. */
  mark(text) {
    this.#marked = text;
    this.#draw();
  }

  /** Return the kind and prompt of a failed reply at the step, best one that names the cause's exception. */
  async #findFailure(run, step, { exception }) {
    const failures = [];
    for (const kind of Object.keys(KIND_WORDS)) {
      if (!this.#steps({ run, kind }).includes(step)) continue;
      for (const { number, episodes } of (await this.#groups(run, kind, step)).groups) {
        for (const { failure } of episodes) if (failure) failures.push({ kind, prompt: number, failure });
      }
    }
    const found = failures.find(({ failure }) => failure.includes(exception)) ?? failures[0];
    return found && { kind: found.kind, prompt: found.prompt };
  }

  #readAddress() {
    const given = new URLSearchParams(location.hash.slice(1));
    const number = (name) => (/^\d+$/.test(given.get(name)) ? Number(given.get(name)) : null);
    const [run, prompt, reply] = ["run", "prompt", "reply"].map((name) => (number(name) ? number(name) - 1 : null));
    this.#choice = { run: run ?? 0, kind: given.get("from") === "eval" ? "eval" : "train", step: number("step"), prompt, reply };
  }

  #choose(changes) {
    const { run, kind, step, prompt, reply } = (this.#choice = { ...this.#choice, reply: null, ...changes });
    const fromOne = (number) => (number === null ? null : number + 1);
    const address = { run: run + 1, from: kind, step, prompt: fromOne(prompt), reply: fromOne(reply) };
    history.replaceState(null, "", `#${new URLSearchParams(Object.entries(address).filter(([, value]) => value !== null))}`);
    return this.#load();
  }

  #stay() {
    if (this.#live && this.#choice.step === null && this.#shown.found.groups.length) this.#choose({ step: this.#shown.step });
  }

  #steps({ run, kind } = this.#choice) {
    const { kept, groups } = this.#runs[run];
    return this.#live ? kept[kind] : kept[kind].filter((step) => `${kind}/${step}` in groups);
  }

  async #groups(run, kind, step, prompt = null) {
    if (step === undefined) return { ...NO_GROUPS, problem: `This run has kept no ${KIND_WORDS[kind]}.` };
    if (!this.#live) return this.#runs[run].groups[`${kind}/${step}`];
    try {
      return await fetchJson(`groups/${run}/${kind}/${step}${prompt === null ? "" : `?prompt=${prompt}`}`);
    } catch {
      return { ...NO_GROUPS, problem: "The server did not send this step. Trying again." };
    }
  }

  async #load() {
    if (this.#choice.run >= this.#runs.length) this.#choice.run = 0;
    const [{ run, kind, step: wanted, prompt }, steps] = [this.#choice, this.#steps()];
    const step = wanted === null ? steps.at(-1) : least(steps, (other) => Math.abs(other - wanted));
    [byId("pick-run").value, byId("pick-kind").value, byId("follow").checked] = [run, kind, wanted === null];
    byId("pick-step").max = Math.max(0, steps.length - 1);
    byId("pick-step").value = steps.indexOf(step);
    const key = [run, kind, step, this.#runs[run].rewinds].join();
    const { found: had, prompt: asked } = this.#shown;
    const leftOut = prompt !== null && prompt !== asked && !had.groups.some(({ number }) => number === prompt);
    if (key !== this.#shown.key || had.problem || leftOut) {
      const request = [key, prompt].join();
      if (request !== this.#loading?.request) this.#loading = { request, answer: this.#groups(run, kind, step, prompt) };
      const loading = this.#loading;
      const found = await loading.answer;
      if (loading !== this.#loading) return; // it has been drawn, or a later choice has overtaken it
      this.#shown = { key, step, prompt, found };
    }
    this.#loading = null;
    this.#draw();
  }

  #draw() {
    const [{ key, step, found }, picker] = [this.#shown, byId("pick-group")];
    const group = found.groups.find(({ number }) => number === this.#choice.prompt) ?? found.groups[0];
    const option = ({ number, prompt, episodes }) => {
      const failed = episodes.filter((episode) => episode.failure).length;
      return new Option(`${number + 1}. ${failed ? `(${failed} failed) ` : ""}${prompt.at(-1)?.text.slice(-60) ?? ""}`, number);
    };
    byId("step-shown").value = step ?? "–";
    redraw(picker, [key, found.groups.map(({ number }) => number)], () => found.groups.map(option));
    if (group && picker.value !== String(group.number)) picker.value = group.number;
    const thumbnails = found.pictures ?? this.#thumbnails;
    redraw(byId("prompt"), [key, group?.number], () => (group ? [promptView(group, thumbnails)] : []));
    const reply = step === this.#choice.step && group?.number === this.#choice.prompt ? this.#choice.reply : null;
    redraw(byId("episodes"), [key, group?.number, reply, this.#marked], () => (group ? episodeViews(group, thumbnails, reply, this.#marked) : []));
    redraw(byId("skipped"), [key], () => skippedViews(found.skipped));
    const notes = this.#notes().filter(Boolean);
    redraw(byId("replies-note"), notes, () => [notes.join(" ")]);
    const missing = this.#runs[this.#choice.run].kept[this.#choice.kind].length - this.#steps().length;
    byId("replies-missing").textContent =
      missing > 0 ? `This file leaves out the replies of ${counted(missing, "step")}; “headway report --serve” has every step.` : "";
  }

  /** Return each way in which what is shown falls short of what was asked for. */
  #notes() {
    const [{ run, kind, step: wanted }, { step, found }] = [this.#choice, this.#shown];
    const holder = this.#runs[run].kept[kind].includes(wanted) ? "This file" : "The run";
    const before = found.sampled ? `its ${counted(found.sampled, "prompt")}` : "its prompts";
    const { fork } = this.#runs[run];
    return [
      found.problem,
      fork && wanted !== null && wanted <= fork.step && step !== wanted && `This run was ${forkText(fork)}.`,
      wanted !== null && step !== undefined && step !== wanted &&
        `${holder} has no ${KIND_WORDS[kind]} of step ${wanted}. These are of step ${step}, the nearest.`,
      found.thinned && `This step was thinned to one of ${before}, to keep the journal under checkpoint.journal_gb.`,
      found.total > found.groups.length &&
        `There is room for ${found.groups.length} of this step's ${counted(found.total, "prompt")}. Those with failures come first.`,
    ];
  }
}
