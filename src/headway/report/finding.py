"""Find episodes in a run's journal: those that hold a text, and the best, the worst and the failed."""

from __future__ import annotations

import itertools
import json
import math
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from headway.run import Run
from headway.store import journal_skim
from headway.store.causes import without_values
from headway.store.journal import DAMAGE, Journal
from headway.store.journal_skim import Outline
from headway.types import Message, thought_apart
from headway.utils.text import redact

Json = dict[str, Any]

RANKINGS = {"best": -1, "worst": 1}  # the sign of the reward by which each sorts
RANKED = 20  # episodes in a ranking
LONGEST_QUERY = 200
_PAGE = 50  # episodes in one answer
_SECONDS = 2.0  # after which an answer opens no further file
_BEFORE, _AFTER = 40, 120  # characters of a snippet, around what was found


class Entry(NamedTuple):
    """One file of the journal. An evaluation sorts after its step."""

    step: int
    held_out: bool


class Hit(NamedTuple):
    """An episode that was found."""

    entry: Entry
    outline: Outline


class Cursor(NamedTuple):
    """Where an answer ended, and so where the next begins."""

    entry: Entry
    skip: int  # episodes of that file

    def __str__(self) -> str:
        return f"{self.entry.step}-{int(self.entry.held_out)}-{self.skip}"

    @classmethod
    def parse(cls, text: str) -> Cursor | None:
        match = re.fullmatch(r"(\d{1,12})-([01])-(\d{1,12})", text)
        return cls(Entry(int(match[1]), match[2] == "1"), int(match[3])) if match else None


@dataclass(slots=True, kw_only=True)
class Survey:
    """What a static page needs to know of the whole journal."""

    rankings: dict[str, list[Hit]]
    failures: dict[str, Hit] = field(default_factory=dict)  # the newest of each kind
    newest_failed: list[Hit] = field(default_factory=list)
    episodes: int = 0
    failed: int = 0
    damaged: int = 0  # files

    @property
    def lists(self) -> list[list[Hit]]:
        """The best, the worst and the failed episodes, each in the order in which they deserve room."""
        return [*self.rankings.values(), list(dict.fromkeys([*self.failures.values(), *self.newest_failed]))]


def survey(run: Run) -> Survey:
    """Read how every episode in the journal fared."""
    journal = Journal(run.path)
    found = Survey(rankings={name: [] for name in RANKINGS})
    for entry in _entries(journal, oldest_first=False):
        try:
            hits = _hits(journal, entry)
        except FileNotFoundError:  # a live run has trimmed it
            continue
        except DAMAGE:
            found.damaged += 1
            continue
        found.episodes += len(hits)
        found.rankings = {name: _ranked(name, ranking + hits) for name, ranking in found.rankings.items()}
        for hit in hits:
            if hit.outline.failure:
                found.failed += 1
                if len(found.failures) < RANKED:
                    found.failures.setdefault(without_values(hit.outline.failure), hit)
                if len(found.newest_failed) < RANKED:
                    found.newest_failed.append(hit)
    return found


def find(run: Run, what: str, *, text: str = "", oldest_first: bool = False, start: Cursor | None = None) -> Json:
    """Look through the journal for a moment, from `start` on. `what` is "text", "failed" or one of RANKINGS.

    Return the "hits", how many of the journal's "entries" have been "read" by now, how many of this answer's were
    "damaged", and the "next" start, if there is more. A ranking is of this answer's files: the page merges them.
    """
    journal = Journal(run.path)
    entries = _entries(journal, oldest_first=oldest_first)
    left = [e for e in entries if start is None or (e >= start.entry if oldest_first else e <= start.entry)]
    pattern = re.compile(re.escape(text), re.IGNORECASE) if what == "text" else None
    deadline = time.monotonic() + _SECONDS
    ranking: list[Hit] = []
    views: list[Json] = []
    damaged = 0
    following = None
    for entry in left:
        if entry != left[0] and time.monotonic() >= deadline:
            following = Cursor(entry, 0)
            break
        try:
            if what in RANKINGS:
                ranking = _ranked(what, ranking + _hits(journal, entry))
                continue
            skip = start.skip if start and start.entry == entry else 0
            room = _PAGE - len(views)
            matches = list(itertools.islice(_matches(journal, entry, pattern, skip), room + 1))
        except FileNotFoundError:  # a live run has trimmed it
            continue
        except DAMAGE:
            damaged += 1
            continue
        views += [view for _, view in matches[:room]]
        if len(matches) > room:
            following = Cursor(entry, skip=matches[room][0])
            break
    return {
        "hits": described(run, ranking) + views,
        "entries": len(entries),
        "read": entries.index(following.entry) if following else len(entries),
        "damaged": damaged,
        "next": following and str(following),
    }


def described(run: Run, hits: list[Hit]) -> list[Json]:
    """Return the hits as the page lists them, each with the start of its last words."""
    journal = Journal(run.path)
    snippets = {}
    for entry in {hit.entry for hit in hits}:
        try:
            for hit, messages in _transcribed(journal, entry):
                if hit in hits:
                    snippets[hit] = _start(["", *_texts(messages)][-1])
        except DAMAGE:  # opening the hit says what is wrong
            continue
    return [_view(hit, snippets.get(hit, "")) for hit in hits]


def _entries(journal: Journal, *, oldest_first: bool) -> list[Entry]:
    entries = [Entry(step, held_out) for held_out in (False, True) for step in journal.steps(held_out)]
    return sorted(entries, reverse=not oldest_first)


def _hits(journal: Journal, entry: Entry) -> list[Hit]:
    return [Hit(entry, outline) for outline in journal_skim.outlines(journal.path(*entry))]


def _transcribed(journal: Journal, entry: Entry) -> Iterable[tuple[Hit, list[Message]]]:
    return zip(_hits(journal, entry), journal_skim.transcripts(journal.path(*entry)), strict=True)


def _ranked(name: str, hits: list[Hit]) -> list[Hit]:
    """Return the top of a ranking, with one episode of a group at most. Of equal rewards, the earlier hit leads."""
    scored = [hit for hit in hits if _reward(hit) is not None and not hit.outline.failure]
    leaders: dict[tuple[Entry, int], Hit] = {}
    for hit in sorted(scored, key=lambda hit: RANKINGS[name] * (hit.outline.reward or 0.0)):
        leaders.setdefault((hit.entry, hit.outline.group), hit)
        if len(leaders) == RANKED:
            break
    return list(leaders.values())


def _matches(journal: Journal, entry: Entry, pattern: re.Pattern[str] | None, skip: int) -> Iterator[tuple[int, Json]]:
    """Yield the episodes that hold the pattern, or without one those that failed, with their places in the file."""
    if pattern is None:
        for place, hit in enumerate(_hits(journal, entry)):
            if place >= skip and hit.outline.failure:
                yield place, _view(hit, _start(hit.outline.failure))
        return
    for place, (hit, messages) in itertools.islice(enumerate(_transcribed(journal, entry)), skip, None):
        # Redacting is slow, so only what matches is redacted. It is then searched again: a secret must not be found.
        for text in map(redact, filter(pattern.search, [*_texts(messages), hit.outline.failure or ""])):
            if match := pattern.search(text):
                yield place, _view(hit, _snippet(text, match.start(), match.end()))
                break


def _texts(messages: list[Message]) -> list[str]:
    """Return an episode's thoughts, words, tool calls and results, as the page writes them."""
    texts = []
    for message in map(thought_apart, messages):
        texts.append(message.get("reasoning_content"))
        said = message.get("content")
        parts = said if isinstance(said, list) else [said]
        texts += [part.get("text") if isinstance(part, dict) else part for part in parts]
        for call in message.get("tool_calls") or []:
            function = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(function, dict):
                texts.append(f"{_as_text(function.get('name', ''))}({_as_text(function.get('arguments', ''))})")
    return [_as_text(text) for text in texts if text]


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _start(text: str) -> str:
    return _snippet(redact(text), 0, 0)


def _snippet(text: str, start: int, end: int) -> str:
    start, end = max(0, start - _BEFORE), end + _AFTER
    return ("…" if start else "") + text[start:end] + ("…" if end < len(text) else "")


def _reward(hit: Hit) -> float | None:
    reward = hit.outline.reward
    return reward if reward is not None and math.isfinite(reward) else None


def _view(hit: Hit, snippet: str) -> Json:
    return {
        "kind": "eval" if hit.entry.held_out else "train",
        "step": hit.entry.step,
        "prompt": hit.outline.group,
        "reply": hit.outline.number,
        "reward": _reward(hit),
        "failed": bool(hit.outline.failure),
        "snippet": snippet,
    }
