// The incidents: a card for each cause. Cards are updated in place, so that one stays open while its count rises.

const FIRST_STEPS = 12; // buttons on a card, until the reader asks for more

/** headway's own advice puts commands between backticks. */
function prose(text) {
  return make("p", "", ...text.split(/`([^`]+)`/).map((piece, at) => (at % 2 ? make("code", "", piece) : piece)));
}

class IncidentCard {
  #heading = make("summary", "");
  #body = make("div", "evidence");
  #steps = make("div", "steps hint");
  #sections = new Map();
  #room = FIRST_STEPS;
  #onPick;
  element = make("div", "card incident", make("details", "", this.#heading, this.#body), this.#steps);

  constructor(onPick) {
    this.#onPick = onPick;
  }

  show(kind, cause, fill) {
    redraw(this.#heading, [cause.count, cause.summary], () =>
      [fill && swatch(fill), make("b", "", kind), ` ${cause.count}× `, make("span", "", cause.summary)]);
    this.#section("What was done", cause.action, prose);
    this.#section("What to try", cause.advice, prose);
    for (const [title, text] of Object.entries(cause.evidence)) this.#section(title, text, (words) => verbatim("", words));
    this.#showSteps(cause);
  }

  #section(title, text, view) {
    if (!text) return;
    if (!this.#sections.has(title)) this.#sections.set(title, this.#body.appendChild(make("div", "")));
    redraw(this.#sections.get(title), text, () => [make("h4", "", title), view(text)]);
  }

  #showSteps(cause) {
    const [shown, rest] = [cause.steps.slice(0, this.#room), cause.steps.length - this.#room];
    const more = () => {
      this.#room *= 10;
      this.#showSteps(cause);
    };
    redraw(this.#steps, [shown, rest], () => [
      shown.length > 0 && "At step",
      ...shown.map((step) => button(String(step), () => this.#onPick(step, cause))),
      rest > 0 && button(`and ${rest} more`, more),
    ]);
  }
}

class IncidentList {
  #cards = new Map();
  #onPick;

  constructor(onPick) {
    this.#onPick = onPick;
  }

  show(runs) {
    const current = new Set();
    runs.forEach(({ incidents }, run) => {
      for (const { kind, causes } of incidents) {
        for (const cause of causes) {
          const key = JSON.stringify([run, kind, cause.number]);
          current.add(key);
          this.#card(key, run).show(kind, cause, runs.length > 1 && colour(run));
        }
      }
    });
    for (const [key, card] of this.#cards) card.element.hidden = !current.has(key);
    byId("no-incidents").hidden = current.size > 0;
  }

  #card(key, run) {
    if (!this.#cards.has(key)) {
      this.#cards.set(key, new IncidentCard((step, cause) => this.#onPick({ run, step, cause })));
      byId("incident-list").append(this.#cards.get(key).element);
    }
    return this.#cards.get(key);
  }
}
