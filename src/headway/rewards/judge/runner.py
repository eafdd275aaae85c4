"""Use the judge as a reward.

In training it compares the completions of a group. In evaluation it compares each with that of the first evaluation.
"""

from __future__ import annotations

import itertools
import json
import random
from collections import Counter
from collections.abc import Sequence

from headway import content
from headway.config import agents
from headway.config.tables import Deadlines
from headway.events import Incident
from headway.rewards.judge import prompt
from headway.rewards.judge.client import Client
from headway.rewards.judge.prompt import Verdict, VerdictError
from headway.rewards.results import RewardResults
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import Slots, together
from headway.types import Failure, Group, Message, Rollout, Task, thought_apart

_EVEN = Verdict(0.5, "There was nothing different to compare it with.")


class JudgeRunner:
    """Has the judge score each group of rollouts. A group with no usable verdict gets a Failure."""

    def __init__(self, settings: agents.Judge, deadlines: Deadlines, reporter: Reporter) -> None:
        self._settings = settings
        self._reporter = reporter
        self.client = Client(settings, deadlines, reporter)
        self._slots = Slots(settings.concurrency)

    async def score(self, rollouts: Sequence[Rollout], when: str, rivals: list[Group] | None) -> RewardResults:
        """Return the judge's score for each rollout.

        With `rivals`, a score is 1 for beating their completion of that prompt, 0.5 for a draw and 0 for a loss.
        """
        results = RewardResults()
        tokens = Counter[str]()
        rival_by_prompt = {_key(group.task): _rival_in(group) for group in rivals or []}

        async def judge(members: list[int]) -> None:
            first = rollouts[members[0]]
            task = first.task
            episodes = [rollouts[member].conversation for member in members]
            if rivals is not None:
                rival = rival_by_prompt.get(_key(task))
                if rivals and rival is None:
                    results.values[members[0]] = None
                    return
                opponent = first.messages if rival is None else rival  # with no rivals yet, it draws with itself
                episodes = [task.messages + side for side in (first.messages, opponent)]
            async with self._slots.held():
                verdicts = await self._compare(episodes, f"on row {task.row} {when}", tokens)
            if isinstance(verdicts, Failure):
                results.values |= dict.fromkeys(members, verdicts)
                return
            for member, verdict in zip(members, verdicts, strict=False):
                if rivals is None:
                    results.values[member] = verdict.score
                else:
                    results.values[member] = _match_points(verdict.score, verdicts[-1].score)
                results.extras[member]["judge"] = verdict.explanation

        groups = itertools.groupby(range(len(rollouts)), key=lambda n: rollouts[n].group)
        await together(judge(list(members)) for _, members in groups)
        results.counts |= {f"judge_{name}": count for name, count in tokens.items()}
        return results

    async def _compare(
        self, episodes: list[list[Message]], where: str, tokens: Counter[str]
    ) -> list[Verdict] | Failure:
        """Return a verdict for each episode, or report why there is none.

        Equal episodes are shown once. The order is shuffled, the same way for the same episodes.
        """
        episodes = [list(map(thought_apart, episode)) for episode in episodes]
        if not self._settings.images:
            episodes = [content.as_text(episode, content.SHOWN) for episode in episodes]
        keys = [json.dumps(episode, default=str) for episode in episodes]
        distinct = dict(zip(keys, episodes, strict=True))
        order = sorted(distinct)
        if len(order) == 1:
            return [_EVEN] * len(episodes)
        random.Random("".join(order)).shuffle(order)
        request: list[Message] = []
        answers: list[str] = []
        try:
            request = prompt.messages(self._settings.rubric, [distinct[key] for key in order], self._settings.max_chars)
            verdicts = await self.client.judge(request, len(order), answers, tokens)
            by_key = dict(zip(order, verdicts, strict=True))
        except VerdictError as error:
            shown = content.text_of(request[-1]["content"], content.SHOWN) if request else ""
            incident = Incident(
                kind="judge-unreadable" if answers else "judge-no-verdict",
                summary=f"The {self.client.remote.name} {error}, {where}.",
                action="That group was left unscored.",
                advice="Use a server that enforces JSON schemas, or a stronger model. If it is slow or the request too "
                "long, raise deadlines.judge, or lower judge.concurrency or judge.max_chars.",
                evidence={"Its answers": "\n\n".join(answers), "Input": shown},
            )
            await self._reporter.episode_failed(incident)
            return Failure(kind="no verdict", what=str(error), remote=True)
        return [by_key[key] for key in keys]


def _rival_in(group: Group) -> list[Message] | None:
    """Return the messages of an evaluation's episode, or None if it has no turn or has lost a picture."""
    completion = group.completions[0]
    messages = completion.as_messages(group.texts[0])
    is_whole = all(picture.data for picture in content.pictures_in(messages))
    return messages if completion.sampled.any() and is_whole else None


def _match_points(score: float, rival_score: float) -> float:
    if score == rival_score:
        return 0.5
    return 1.0 if score > rival_score else 0.0


def _key(task: Task) -> tuple[int, str]:
    return task.row, json.dumps(task.shown, default=str)
