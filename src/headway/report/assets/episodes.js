// One prompt, and its replies side by side: failures first, then the best.

/** `thumbnails` has a data URL for each key, or null if the journal has lost that picture. */
function picturesView(keys, thumbnails) {
  const view = (key) => {
    if (!thumbnails[key]) return make("div", "hint", key in thumbnails ? "The journal has lost this picture." : "No room for this picture.");
    return Object.assign(make("img", ""), { src: thumbnails[key], alt: "A picture that the model was given", title: `episodes/pictures/${key}` });
  };
  return keys && make("div", "pictures", ...keys.map(view));
}

const callText = (call) => `${call.name}(${call.arguments})`;

function messageView(message, labelled, thumbnails) {
  const calls = message.calls.map((call) => verbatim("call", callText(call)));
  const role = message.tool ? `result of ${message.tool}` : message.role;
  const empty = message.reasoning ? "No answer." : "Empty.";
  return make(
    "div", message.role === "tool" ? "tool" : "",
    labelled && make("div", "role", role),
    picturesView(message.pictures, thumbnails),
    message.reasoning && make("div", "thought", make("div", "role", "thought"), verbatim("dim", message.reasoning)),
    message.reasoning && message.text && make("div", "role", "answer"),
    message.text && verbatim("", message.text),
    !message.text.trim() && !calls.length && make("div", "hint", message.text ? "Only white space." : empty),
    ...calls,
  );
}

/** `rewards` are those of the whole group. */
function episodeView(episode, rewards, thumbnails) {
  const gain = episode.reward === null || new Set(rewards).size < 2 ? 0 : episode.reward - sum(rewards) / rewards.length;
  const standing = Math.abs(gain) > 1e-12 * Math.abs(episode.reward) &&
    make("span", gain > 0 ? "good" : "bad", ` ${gain > 0 ? "+" : "−"}${Number(Math.abs(gain).toPrecision(4))} on the mean`);
  const parts = Object.entries(episode.rewards).map(([name, value]) => `${name} ${figure(value)}`);
  const facts = [...(parts.length > 1 ? parts : []), counted(episode.tokens, "token"), episode.finish === "length" && "cut off"];
  const extras = Object.entries(episode.extras).map(([name, text]) =>
    make("div", "extra", make("div", "role", name === "judge" ? "the judge's reason" : name), verbatim("", text)));
  const scored = [make("span", "hint", "reward "), make("b", "", figure(episode.reward, rewards)), standing];
  const unscored = episode.failure ? [make("b", "bad", "failed")] : [rewards.length > 0 && make("span", "hint", "no reward applied")];
  const reward = episode.reward === null ? unscored : scored;
  return make(
    "div", episode.failure ? "card episode with-failure" : "card episode",
    make("div", "", ...reward, make("div", "hint", facts.filter(Boolean).join(" · "))),
    episode.failure && verbatim("failure bad", episode.failure),
    episode.pictures && make("div", "", make("div", "role", "from the agent"), picturesView(episode.pictures, thumbnails)),
    make("div", "messages", ...episode.messages.map((message) => messageView(message, episode.messages.length > 1, thumbnails))),
    ...extras,
  );
}

function promptView(group, thumbnails) {
  const rewards = new Set(group.episodes.filter((episode) => !episode.failure).map((episode) => episode.reward));
  const why = ["its replies all failed", "its rewards tied"][rewards.size] ?? "it was only screened";
  const unused = !group.used && make("div", "hint", `Not learned from: ${why}.`);
  return make("div", "card", make("div", "messages", ...group.prompt.map((message) => messageView(message, true, thumbnails))), unused);
}

/** Return the prompts that the curriculum passed over in a step. */
function skippedViews(skipped = []) {
  const line = ({ row, ending, pass_rate }) =>
    make("div", "", make("div", "hint", `row ${row}, pass rate about ${Math.round(100 * pass_rate)}%`), verbatim("", ending));
  return skipped.length ? [make("details", "card", make("summary", "", "Prompts skipped in this step, as likely to tie"), ...skipped.map(line))] : [];
}

/** `chosen` is the place in the group of a reply to single out, and `text` is marked wherever a search would find it. */
function episodeViews(group, thumbnails, chosen, text) {
  const rewards = group.episodes.map((episode) => episode.reward).filter((reward) => reward !== null);
  const merit = (episode) => episode.reward ?? -Number.MAX_VALUE;
  const ranked = group.episodes.toSorted((a, b) => Boolean(b.failure) - Boolean(a.failure) || merit(b) - merit(a));
  return ranked.map((episode) => {
    const view = episodeView(episode, rewards, thumbnails);
    for (const block of view.querySelectorAll(".messages pre, .failure")) highlight(block, text);
    if (episode === group.episodes[chosen]) {
      view.classList.add("chosen");
      view.tabIndex = -1;
    }
    return view;
  });
}
