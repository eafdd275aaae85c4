// Search a run's replies, and jump to the best, the worst and the failed. A live page asks its server, which reads the
// whole journal a little at a time. A file looks through what it holds.

const PAGE = 50; // hits, after which the reader must ask for more
const RANKED = 20;
const RANKINGS = { best: -1, worst: 1 }; // the sign of the reward by which each sorts
const LONGEST_LOOK = 20_000; // milliseconds, after which the reader must ask to go on
const [BEFORE, AFTER] = [40, 120]; // characters of a snippet, around what was found

const replyCount = (count) => counted(count, "reply", "replies");
const entryCount = (count) => counted(count, "step or evaluation", "steps and evaluations");

function snippetOf(text, index, length) {
  const [start, end] = [Math.max(0, index - BEFORE), index + length + AFTER];
  const whole = text.slice(start, end).replace(/^\p{Surrogate}|\p{Surrogate}$/gu, ""); // no half of a character
  return `${start ? "…" : ""}${whole}${end < text.length ? "…" : ""}`;
}

/** Return the snippet that shows why an episode is found, or null if it is not. Without a pattern, failures are found. */
function snippetIfFound({ messages, failure }, pattern) {
  if (!pattern) return failure ? snippetOf(failure, 0, 0) : null;
  const texts = messages.flatMap(({ reasoning, text, calls }) => [reasoning ?? "", text, ...calls.map(callText)]);
  for (const text of [...texts, failure]) {
    const match = pattern.exec(text);
    if (match) return snippetOf(text, match.index, match[0].length);
  }
  return null;
}

/** A look through the replies that a file holds. `hits` grows with each call of `more`. */
class FileLook {
  hits = [];
  #all = [];
  #scope;
  #damaged;

  constructor(run, { what, text, order }) {
    const { episodes, failed, damaged } = run.journal;
    this.#damaged = damaged;
    if (what in RANKINGS) {
      this.#all = run.rankings[what];
      this.#scope = `Ranked among all ${replyCount(episodes)} in the journal.`;
      return;
    }
    const entries = Object.entries(run.groups).map(([key, { groups }]) => ({ kind: key.split("/")[0], step: Number(key.split("/")[1]), groups }));
    entries.sort((a, b) => (order === "oldest" ? 1 : -1) * (a.step - b.step || (a.kind === "eval") - (b.kind === "eval")));
    const pattern = what === "text" ? patternOf(text) : null;
    let held = 0;
    for (const { kind, step, groups } of entries) {
      for (const { number, episodes } of groups) {
        held += episodes.length;
        episodes.forEach((episode, reply) => {
          const snippet = snippetIfFound(episode, pattern);
          if (snippet !== null) this.#all.push({ kind, step, prompt: number, reply, reward: episode.reward, failed: Boolean(episode.failure), snippet });
        });
      }
    }
    const [here, there] = pattern ? [held, episodes] : [this.#all.length, failed];
    const things = pattern ? replyCount(there) : counted(there, "failed reply", "failed replies");
    this.#scope = here < there
      ? `This file holds ${here.toLocaleString("en")} of the journal's ${things}; “headway report --serve” looks through all.`
      : `Looked through ${pattern ? "all" : "the journal's"} ${replyCount(episodes)}${pattern ? " in the journal" : ""}.`;
  }

  get state() {
    return { count: this.#all.length, done: this.hits.length === this.#all.length, exact: true, scope: this.#scope, damaged: this.#damaged };
  }

  async more() {
    this.hits = this.#all.slice(0, this.hits.length + PAGE);
  }
}

/** A look through the whole journal. Each call of `more` is one bounded request, which goes on where the last ended. */
class ServedLook {
  hits = [];
  #query;
  #answer = { next: "", read: 0, entries: 0 };
  #damaged = 0;

  constructor(query) {
    this.#query = query;
  }

  get state() {
    const { next, read, entries } = this.#answer;
    const done = next === null;
    const scope = done ? `Looked through the whole journal: ${entryCount(entries)}.` : `Looked through ${read} of the journal's ${entryCount(entries)} so far.`;
    return { count: this.hits.length, done, exact: done, scope: done || entries ? scope : "", damaged: this.#damaged };
  }

  async more() {
    const { run, what, text, order } = this.#query;
    this.#answer = await fetchJson(`find/${run}/${what}?${new URLSearchParams({ text, order, start: this.#answer.next })}`);
    this.#damaged += this.#answer.damaged;
    this.hits = [...this.hits, ...this.#answer.hits];
    if (what in RANKINGS) this.hits = this.hits.sort((a, b) => RANKINGS[what] * (a.reward - b.reward)).slice(0, RANKED);
  }
}

class Finder {
  #live;
  #browser;
  #runs = [];
  #query = null;
  #look = null;
  #busy = null; // the look that is being continued
  #list = byId("hits");

  constructor(live, browser) {
    [this.#live, this.#browser] = [live, browser];
    const box = byId("find-text");
    byId("find").addEventListener("submit", (event) => {
      event.preventDefault();
      this.#begin(box.value ? "text" : null);
    });
    box.addEventListener("input", () => !box.value && this.#query?.what === "text" && this.#begin(null));
    for (const what of ["best", "worst", "failed"]) byId(`find-${what}`).addEventListener("click", () => this.#jump(what));
    byId("find-order").addEventListener("change", () => this.#query && this.#begin(this.#query.what, this.#query.text));
    byId("pick-run").addEventListener("change", () => {
      this.show(this.#runs);
      if (this.#query) this.#begin(this.#query.what, this.#query.text);
    });
    byId("find-more").addEventListener("click", () => this.#more());
    byId("find-close").addEventListener("click", () => {
      this.#begin(null);
      box.focus();
    });
    addEventListener("keydown", (event) => this.#press(event));
  }

  show(runs) {
    this.#runs = runs;
    const rewarded = runs.some(({ metrics }) => "reward" in metrics || "eval_reward" in metrics);
    for (const what of Object.keys(RANKINGS)) byId(`find-${what}`).hidden = !rewarded;
  }

  async #jump(what) {
    const look = await this.#begin(what);
    if (look === this.#look && look.hits.length) this.#list.firstElementChild.click();
  }

  /** Start a look for "text", "best", "worst" or "failed", or with null close the results. Return it once it rests. */
  async #begin(what, text = what === "text" ? byId("find-text").value : "") {
    const order = what in RANKINGS ? "newest" : byId("find-order").value;
    const query = (this.#query = what && { run: this.#browser.run, what, text, order });
    const look = (this.#look = query && (this.#live ? new ServedLook(query) : new FileLook(this.#runs[query.run], query)));
    byId("found").hidden = !look;
    this.#list.replaceChildren();
    this.#browser.mark(text);
    if (look) await this.#advance();
    return look;
  }

  async #more() {
    const had = this.#query.what in RANKINGS ? 0 : this.#look.hits.length;
    if (this.#busy === this.#look) return;
    await this.#advance();
    this.#focus(this.#list.children[had]);
  }

  /** Go on until there is another page of hits, the journal ends, or the time is up. */
  async #advance() {
    const look = (this.#busy = this.#look);
    const [enough, deadline] = [look.hits.length + PAGE, performance.now() + LONGEST_LOOK];
    let problem = "";
    try {
      do {
        this.#draw("Looking…");
        await look.more();
      } while (look === this.#look && !look.state.done && look.hits.length < enough && performance.now() < deadline);
    } catch (error) {
      problem = `The server did not answer (${error.message.slice(0, 200)}).`;
    }
    if (look !== this.#look) return; // a later look has overtaken this one
    this.#busy = null;
    this.#draw(problem);
  }

  #draw(news) {
    const { hits, state } = this.#look;
    const name = this.#runs.length > 1 && `${this.#runs[this.#query.run].name}:`;
    const damage = state.damaged > 0 && `Left out ${counted(state.damaged, "damaged file")}.`;
    const parts = [name, (state.count > 0 || state.exact) && this.#headline(state), state.scope, damage, news];
    byId("find-note").textContent = parts.filter(Boolean).join(" ");
    byId("find-more").hidden = state.done;
    const rows = [...this.#list.children];
    const firstNew = hits.findIndex((hit, at) => rows[at]?.hit !== hit);
    if (firstNew < 0) return;
    for (const row of rows.slice(firstNew)) row.remove();
    this.#list.append(...hits.slice(firstNew).map((hit) => this.#row(hit)));
    if (!this.#current) this.#list.firstElementChild.tabIndex = 0;
  }

  #headline({ count, exact }) {
    const { what, text } = this.#query;
    if (what in RANKINGS) return count ? `The ${what} ${count > 1 ? `${count} replies, at most one of a group` : "reply"}.` : "No reply has a reward.";
    const found = what === "text" ? `${replyCount(count)} with “${text}”` : counted(count, "failed reply", "failed replies");
    return `${exact ? "" : "At least "}${found}.`;
  }

  #row(hit) {
    const { run, text } = this.#query;
    const place = `${hit.kind === "eval" ? "held out, " : ""}step ${hit.step}, prompt ${hit.prompt + 1}`;
    const outcome = hit.failed ? make("b", "bad", "failed") : make("b", "", hit.reward !== null && figure(hit.reward));
    const row = make("button", "hit", make("span", "hint", place), outcome, highlight(verbatim("", hit.snippet), text));
    row.addEventListener("click", () => {
      this.#focus(row);
      for (const other of this.#list.children) other.setAttribute("aria-current", other === row);
      this.#browser.openReply({ run, ...hit });
    });
    return Object.assign(row, { hit, tabIndex: -1 });
  }

  /** The list is one stop of the Tab key, at this row. */
  get #current() {
    return this.#list.querySelector('[tabindex="0"]');
  }

  #focus(row) {
    if (!row) return;
    if (this.#current) this.#current.tabIndex = -1;
    row.tabIndex = 0;
    row.focus();
  }

  #press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const { target, key } = event;
    const typing = target.matches("input[type=search], select");
    const [current, list] = [this.#current, this.#list];
    const moves = { ArrowDown: current?.nextElementSibling, ArrowUp: current?.previousElementSibling, Home: list.firstElementChild, End: list.lastElementChild };
    if (key === "/" && !typing) {
      byId("find-text").focus();
      byId("find-text").select();
    } else if (list.contains(target) && key in moves) this.#focus(moves[key]);
    else if (current && target === byId("find-text") && key === "ArrowDown") this.#focus(current);
    else if (current && byId("episodes").contains(target) && key === "Escape") this.#focus(current);
    else return;
    event.preventDefault();
  }
}
