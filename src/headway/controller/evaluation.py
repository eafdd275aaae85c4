"""Score the policy on the held-out prompts."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from headway.controller import demonstrations, metrics
from headway.controller.eval_summary import EvalSummary
from headway.controller.inputs import Inputs
from headway.controller.rollouts.collector import PromptToSample, RolloutCollector
from headway.events import Metrics
from headway.learner.client.client import LearnerClient
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import offload
from headway.types import Group, Logged, Rollout

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Evaluation:
    """The scored completions of one evaluation, and what they come to."""

    groups: list[Group]
    measured: Metrics  # the episode metrics, over all the sets
    summary: EvalSummary | None = None  # if there are rewards
    losses: Mapping[str, float] = field(default_factory=dict)  # by set, of its rows' own completions

    def metrics(self) -> Metrics:
        """Return what it adds to a step's line."""
        overall = {f"eval_{name}": value for name, value in self.measured.items()}
        losses = {f"eval/{name}/loss": loss for name, loss in self.losses.items()}
        return overall | (self.summary.metrics() if self.summary else {}) | losses


class Evaluator:
    """Samples completions for each held-out prompt, and scores them. Training and `headway eval` share it."""

    def __init__(self, inputs: Inputs, collector: RolloutCollector, learner: LearnerClient, reporter: Reporter) -> None:
        self._renderer = inputs.renderer
        self._learner = learner
        self._config = inputs.config
        self._held_out = inputs.held_out
        self._last_step = inputs.steps
        self._collector = collector
        self._reporter = reporter

    def is_due(self, step: int) -> bool:
        if self._config.eval is None:
            return False
        return step % self._config.eval.every == 0 or step == self._last_step

    async def evaluate(self, step: int, rivals: list[Group]) -> Evaluation:
        """Evaluate the weights that were published last.

        A judge's scores are relative, so it compares each completion with one for the same prompt in `rivals`.
        """
        groups = await offload(
            lambda: demonstrations.as_groups(self._held_out.tasks, self._renderer, step),
            what="the held-out completions' text",
            whom="the tokenizer",
            seconds=self._config.deadlines.stall,
        )
        evaluation = await self._sample_and_score(step, rivals) if self._config.rewarded else Evaluation(groups, {})
        if not groups:
            return evaluation
        loss, by_set = await demonstrations.held_out_loss(self._learner, groups)
        return replace(evaluation, measured=evaluation.measured | {"loss": loss}, losses=by_set)

    async def _sample_and_score(self, step: int, rivals: list[Group]) -> Evaluation:
        config = self._config
        settings = config.eval
        assert settings
        tasks = self._held_out.tasks
        logger.debug("step %d: evaluating on %d held-out prompts", step, len(tasks))
        prompts = [PromptToSample(task, self._held_out.seeds(task, config.seed)) for task in tasks]
        sampling = settings.sampling(config.sampling)
        rollouts = await self._collector.sample(
            prompts, what="the held-out replies", greedy=settings.greedy, sampling=sampling
        )
        if config.judge:
            groups, all_logged = await self._score_against(rivals, rollouts, step)
        else:
            groups, logged = await self._collector.score(rollouts, steps_done=step, held_out=True)
            all_logged = [logged]

        measured = metrics.of_groups(groups) | metrics.of_logged(all_logged)
        if config.judge:
            measured["win_rate"] = measured.get("rewards/judge")
        summary = await offload(
            lambda: EvalSummary(groups, settings), what="the evaluation's figures", seconds=config.deadlines.stall
        )
        if doubt := summary.doubt():
            self._reporter.warn_once("eval.solved_at", doubt)
        return Evaluation(groups, measured, summary)

    async def _score_against(
        self, rivals: list[Group], rollouts: list[list[Rollout]], step: int
    ) -> tuple[list[Group], list[Logged]]:
        """Score in rounds, since a judge's match is one against one: sample n meets its rival's sample n."""
        rounds, all_logged = [], []
        for number in range(len(rollouts[0])):
            ours = [[group[number]] for group in rollouts]
            theirs = [_only_sample(rival, number % len(rival.scores)) for rival in rivals]
            groups, logged = await self._collector.score(ours, steps_done=step, held_out=True, rivals=theirs)
            rounds.append(groups)
            all_logged.append(logged)
        return [Group.joined(parts) for parts in zip(*rounds, strict=True)], all_logged


def _only_sample(group: Group, number: int) -> Group:
    return replace(
        group, completions=[group.completions[number]], texts=[group.texts[number]], scores=[group.scores[number]]
    )
