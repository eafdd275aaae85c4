"""Sample and score: a step's round of groups, or the held-out prompts."""

from __future__ import annotations

import functools
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from headway.algorithms.control import lr_factor
from headway.controller import health
from headway.controller.inputs import Inputs
from headway.controller.samplers.builtin import InferenceBackend
from headway.data import loader
from headway.data.raw_text import raw_text
from headway.events import Incident, Metrics
from headway.protocol import GenerationRequest
from headway.rewards.manager import RewardManager
from headway.rewards.runner import Rollout
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import offload
from headway.types import Completion, DataCursor, Group, RolloutBatch, StepMetadata, Task
from headway.workers.calls import TrainerState


class RolloutCollector:
    def __init__(self, inputs: Inputs, source: InferenceBackend, scorer: RewardManager, reporter: Reporter) -> None:
        self._inputs, self._config = inputs, inputs.config
        self._source, self._scorer, self._reporter = source, scorer, reporter

    async def round(self, step: int, position: DataCursor) -> RolloutBatch:
        """Return a step with something to learn from. Raises GaveUpError rather than sample for ever."""
        config, measured = self._config, Counter[str]()
        if not self._scorer.has_code(position.code):  # prompts that failed under other code get another chance
            position = replace(position, strikes={})
        position = replace(position, code=self._scorer.code)
        groups: list[Group] = []
        allowance, rounds = 1 + config.algorithm.resample, 0
        while (accepted := sum(group.used for group in groups)) < config.prompts_per_step:
            if accepted and rounds >= allowance:
                break
            if rounds >= allowance * config.recovery.patience:
                raise await self._give_up(step, groups, rounds)
            drawn, position = await self._draw(position, config.prompts_per_step - accepted)
            seeds = [[loader.seed_of(config.seed, step, at, n) for n in range(config.group_size)] for at, _ in drawn]
            fresh = await self.groups([task for _, task in drawn], seeds, step - 1, measured)
            groups += [replace(group, used=self._usable(group)) for group in fresh]
            rounds += 1
        position = await self._strike(step, position, groups)
        optimizer, critic, steps = config.optimizer, config.critic, self._inputs.steps
        plan = StepMetadata(
            step=step,
            lr=(optimizer.lr or 0.0)
            * lr_factor(optimizer, step, steps, max(optimizer.warmup_steps, round(optimizer.warmup_share * steps))),
            critic_lr=(critic.lr or 0.0) * lr_factor(optimizer, step, steps, critic.warmup_steps) if critic else 0.0,
            max_new_tokens=config.sampling.max_new_tokens,
            position=position,
            metrics=dict(measured),
            renormalised=config.sampler_renormalises,
        )
        return RolloutBatch(plan, groups)

    async def held_out(self, step: int, baseline: list[Group]) -> tuple[list[Group], Metrics]:
        """Return the greedy replies and their measures. A judge compares them with those in `baseline`."""
        tasks, logged = self._inputs.held_out, Counter[str]()
        groups = await self.groups(tasks, [[0]] * len(tasks), step, logged, baseline)
        measured = health.summary(groups) | {name: x for name, x in logged.items() if not name.endswith("seconds")}
        return groups, measured | ({"win_rate": measured.get("rewards/judge")} if self._config.judge else {})

    async def groups(
        self,
        tasks: Sequence[Task],
        seeds: list[list[int]],
        done: int,
        measured: Counter[str],
        baseline: list[Group] | None = None,
    ) -> list[Group]:
        """Play and score an episode for each seed. `measured` gets the seconds taken and the rewards' own metrics."""
        inputs, source, began, greedy = self._inputs, self._source, time.monotonic(), baseline is not None
        what = "the held-out replies" if greedy else f"the replies of step {done + 1}"
        version = await source.begin()
        if (stage := self._scorer.stage) and inputs.chat:
            play = functools.partial(stage.play, tasks, seeds, inputs.renderer, inputs.chat)
            rollouts = await source.episodes(play, what, greedy=greedy)
        else:
            queries = [
                GenerationRequest(prompt_ids=task.prompt_ids, seeds=own) for task, own in zip(tasks, seeds, strict=True)
            ]
            completions = await source.completions(queries, what, greedy=greedy)
            decode = functools.partial(self._rollouts, tasks, completions)
            rollouts = await offload(
                decode, what="the replies' text", whom="the tokenizer", seconds=self._config.deadlines.stall
            )
        await source.rest()
        if any(reward.raw for reward in self._config.rewards):
            decode = functools.partial(self._with_raw_texts, rollouts)
            rollouts = await offload(
                decode, what="the replies' raw text", whom="the tokenizer", seconds=self._config.deadlines.stall
            )
        sampled_at = time.monotonic()
        epoch = done * self._config.prompts_per_step / len(inputs.loader.rows)
        state = TrainerState(global_step=done, max_steps=inputs.steps, epoch=epoch, evaluating=greedy)
        groups, logged = await self._scorer.score(rollouts, state, baseline)
        measured.update({"sample_seconds": sampled_at - began, "score_seconds": time.monotonic() - sampled_at})
        for name, value in logged.items():  # a step of several rounds adds up counts, and keeps the last of the means
            if name.startswith("logged/"):
                measured[name] = value  # type: ignore[assignment]
            else:
                measured[name] += value  # type: ignore[assignment]
        return [replace(group, version=version) for group in groups]

    def _rollouts(self, tasks: Sequence[Task], completions: list[list[Completion]]) -> list[list[Rollout]]:
        renderer = self._inputs.renderer
        return [
            [
                Rollout(group=number, task=task, completion=completion, text=renderer.text(completion))
                for completion in completions[number]
            ]
            for number, task in enumerate(tasks)
        ]

    def _with_raw_texts(self, groups: list[list[Rollout]]) -> list[list[Rollout]]:
        tokenizer, stop = self._inputs.renderer.tokenizer, self._config.sampling.stop
        return [
            [replace(a, raw_text=raw_text(tokenizer, a.task, a.completion, stop)) for a in group] for group in groups
        ]

    def _usable(self, group: Group) -> bool:
        if self._config.algorithm.resample:
            return not group.tied
        return group.failed < len(group.scores)

    async def _draw(self, position: DataCursor, count: int) -> tuple[list[tuple[int, Task]], DataCursor]:
        source, stall = self._inputs.loader, self._config.deadlines.stall
        drawn = await offload(lambda: source.draw(position, count), what="the next prompts", seconds=stall)
        for incident in source.new_incidents():
            await self._reporter.incident(incident)
        for skipping in filter(None, (source, self._inputs.held_out_loader)):
            if skipping.first_skipped is not None:
                where, limit = skipping.rows.where(skipping.first_skipped), self._inputs.renderer.limit
                advice = 'Raise max_prompt_tokens, or set long_prompts = "truncate", to use them.'
                self._reporter.warn_once(
                    skipping.rows.name, f"Skipping prompts over {limit} tokens, such as {where}. {advice}"
                )
        return drawn

    async def _strike(self, step: int, position: DataCursor, groups: list[Group]) -> DataCursor:
        after = loader.strike(position, groups)
        for row, strikes in after.strikes.items():
            if strikes >= loader.STRIKES > position.strikes.get(row, 0):
                where = self._inputs.loader.rows.where(int(row))
                incident = Incident(
                    kind="prompt-set-aside",
                    summary=f"Scoring failed for {strikes} replies in a row to {where}.",
                    action="That prompt is set aside until the reward code changes.",
                    advice="The reward's own incident has the stack and the input.",
                    step=step,
                )
                await self._reporter.incident(incident)
        return after

    async def _give_up(self, step: int, groups: list[Group], rounds: int) -> Exception:
        failed, total = sum(group.failed for group in groups), sum(len(group.scores) for group in groups)
        if failed > total / 2:
            return await self._scorer.give_up(f"{failed} of {total} episodes failed in {rounds} tries at step {step}")
        rewards = sorted({score.total for group in groups for score in group.scores if score.total is not None})
        incident = Incident(
            kind="gave-up-tied",
            summary=f"Dynamic sampling rejected 100% of {len(groups)} groups at step {step}: all were tied.",
            action=f"Gave up after {rounds} rounds.",
            advice="The task is too hard, is already solved, or the reward is constant. Use other prompts, a finer "
            "reward or a larger group_size; `headway export` gives the model so far.",
            evidence={"Rewards seen": str(rewards[:20]), "A reply": groups[-1].texts[0]},
        )
        return await self._reporter.giving_up(incident)
