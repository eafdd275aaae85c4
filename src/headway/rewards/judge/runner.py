"""The judge as a reward: a group side by side in training, and each reply against the first ones in evaluation."""

from __future__ import annotations

import itertools
import json
import random
from collections.abc import Sequence

from headway.config import agents
from headway.config.tables import Deadlines
from headway.events import Incident
from headway.rewards.judge import prompt
from headway.rewards.judge.client import Client
from headway.rewards.judge.prompt import Verdict, VerdictError
from headway.rewards.results import RewardResults
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import each
from headway.types import Failure, Group, Message, Rollout, Task, as_messages

_EVEN = Verdict(0.5, "There was nothing different to compare it with.")


class JudgeRunner:
    def __init__(self, settings: agents.Judge, deadlines: Deadlines, reporter: Reporter) -> None:
        self._settings, self._reporter = settings, reporter
        self.client = Client(settings, deadlines, reporter)

    async def score(self, rollouts: Sequence[Rollout], when: str, rivals: list[Group] | None) -> RewardResults:
        """With `rivals`, a score is 1 for beating their reply to that prompt, 0.5 for a draw and 0 for a loss."""
        results, earlier = RewardResults(), {_key(group.task): group.episodes(0)[0] for group in rivals or []}

        async def judge(members: list[int]) -> None:
            task, episodes = rollouts[members[0]].task, [rollouts[n].conversation for n in members]
            if rivals is not None:
                old, new = earlier.get(_key(task)), rollouts[members[0]]
                if rivals and (old is None or not any(old.trained)):
                    results.values[members[0]] = None
                    return
                episodes = [as_messages(task.prompt) + said for said in (new.messages, (old or new).messages)]
            found = await self._compare(episodes, f"on row {task.row} {when}")
            if isinstance(found, Failure):
                results.values |= dict.fromkeys(members, found)
                return
            for member, verdict in zip(members, found, strict=False):
                rival = found[-1].score
                win = (verdict.score > rival) + (verdict.score == rival) / 2
                results.values[member] = verdict.score if rivals is None else win
                results.extras[member]["judge"] = verdict.explanation

        self.client.tokens.clear()
        groups = itertools.groupby(range(len(rollouts)), key=lambda n: rollouts[n].group)
        await each([list(members) for _, members in groups], judge, at_once=self._settings.concurrency)
        results.counts |= {f"judge_{name}": count for name, count in self.client.tokens.items()}
        return results

    async def _compare(self, episodes: list[list[Message]], where: str) -> list[Verdict] | Failure:
        """Equal episodes are shown once. The order is shuffled, the same way for the same episodes."""
        keys = [json.dumps(episode, default=str) for episode in episodes]
        distinct = dict(zip(keys, episodes, strict=True))
        if len(order := sorted(distinct)) == 1:
            return [_EVEN] * len(episodes)
        random.Random("".join(order)).shuffle(order)
        request, answers = list[Message](), list[str]()
        try:
            request = prompt.messages(self._settings.rubric, [distinct[key] for key in order], self._settings.max_chars)
            found = dict(zip(order, await self.client.judge(request, len(order), answers), strict=True))
        except VerdictError as error:
            incident = Incident(
                kind="judge-unreadable" if answers else "judge-no-verdict",
                summary=f"The {self.client.remote.name} {error}, {where}.",
                action="That group was left unscored.",
                advice="Use a server that enforces JSON schemas, or a stronger model. If it is slow or the request too "
                "long, raise deadlines.judge, or lower judge.concurrency or judge.max_chars.",
                evidence={"Its answers": "\n\n".join(answers), "Input": request[-1]["content"] if request else ""},
            )
            await self._reporter.episode_failed(incident)
            return Failure(kind="no verdict", what=str(error), remote=True)
        return [found[key] for key in keys]


def _key(task: Task) -> tuple[int, str]:
    return task.row, json.dumps(task.prompt, default=str)
