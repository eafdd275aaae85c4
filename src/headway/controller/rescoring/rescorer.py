"""All of `rescore` apart from calling the rewards, which the controller does in workers and `--debug` in place."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from headway.config.command import Command
from headway.config.config import Config
from headway.controller.rescoring.comparison import Comparison
from headway.controller.rescoring.rebuilding import Rebuilder, tokenizer_of
from headway.controller.rescoring.request import Rescoring
from headway.data.run_data import MissingDataError, RunData
from headway.data.stream_rows import is_stream_digest
from headway.errors import InputError
from headway.model_ref import ModelRef
from headway.rewards.calls import TrainerState
from headway.rewards.requests import RewardRequests
from headway.rewards.results import RewardResults, WeightedResults, scored_groups
from headway.store import incident_inputs
from headway.store.journal import Journal
from headway.store.stored_steps import StoredStep, StoredSteps
from headway.types import Failure, Group, Rollout, Score
from headway.workers.calls import Value


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    """Groups that were scored together. Index i is the same group in all three lists."""

    step: int
    state: TrainerState
    numbers: list[int]  # in their step
    journalled: list[Group]
    rollouts: list[list[Rollout]]
    config: Config  # with the limit on new tokens that they were sampled under
    rivals: list[Group] | None = None  # for a judge of held-out replies

    @property
    def to_score(self) -> list[Rollout]:
        return [rollout for group in self.rollouts for rollout in group if not rollout.failure]


def tokenizer_for_rewards(command: Command) -> ModelRef:
    """Return the tokenizer for the dialects that offer one. With no such reward, the model need not exist any more."""
    if any(reward.dialect not in ("trl", "verl") for reward in command.config.rewards):
        return tokenizer_of(command)
    return ModelRef(name=command.config.model, revision=None, identity="")


class Rescorer:
    """Reads batches one at a time, takes what the rewards made of each, and compares that with the journal."""

    def __init__(self, command: Command, rewards: Sequence[RewardRequests], warn: Callable[[str], None]) -> None:
        """warn(text) may be called with the same text again. Raises InputError."""
        details: Rescoring = command.details
        self._command = command
        self._details = details
        self._selection = details.selection
        self._warn = warn
        self._kept = dict(details.kept)
        self._found_kept: set[str] = set()  # an agent or an environment need not give a reward
        self.rewards = [each for each in rewards if self._can_run(each)]
        held_out = details.selection.held_out
        self._data = RunData(details.run, details.stored, command.record, details.data, held_out=held_out)
        self._training_data = self._data
        if held_out:
            trained_on = details.data if details.stored.get("eval", {}).get("share") else None
            self._training_data = RunData(details.run, details.stored, command.record, trained_on, held_out=False)
        self._rebuilder = Rebuilder(command, self.rewards, self._data, warn)
        self._comparison = Comparison()
        self._journal: StoredSteps | None = None

    def batches(self) -> Iterator[Batch]:
        """Yield the chosen episodes. Raises InputError."""
        selection, run = self._selection, self._details.run
        if selection.incident:
            yield self._incidents_batch(selection.incident)
            return
        self._journal = StoredSteps(run, selection.steps, held_out=selection.held_out)
        if not self._journal.steps:
            held_out = "held-out " if selection.held_out else ""
            raise InputError(f"{run} has no {held_out}episodes in its journal.")
        for step in self._journal.steps:
            if stored := self._journal.read(step):
                yield from self._batches_of(stored)

    def add(self, batch: Batch, results: Sequence[WeightedResults]) -> list[Score]:
        """Take what the rewards gave for `batch.to_score`, and return the scores."""
        rollouts = itertools.chain.from_iterable(batch.rollouts)
        scores = (score for group in batch.journalled for score in group.scores)
        old = [score for rollout, score in zip(rollouts, scores, strict=True) if not rollout.failure]
        kept = [
            WeightedResults(name, weight, RewardResults(dict(enumerate(_kept_value(name, score) for score in old))))
            for name, weight in self._kept.items()
            if any(name in score.parts for score in old)
        ]
        self._found_kept.update(each.name for each in kept)
        groups = scored_groups(batch.rollouts, [*results, *kept], batch.config, evaluating=batch.state.evaluating)
        for number, before, after in zip(batch.numbers, batch.journalled, groups, strict=True):
            if self._selection.takes(number, before.task.row):
                self._comparison.add(batch.step, number, before, after.scores)
        return [score for group in groups for score in group.scores]

    def result(self) -> dict[str, Any]:
        """Return the figures, and warn of what they leave out. Raises InputError if there was nothing to score."""
        selection, journal = self._selection, self._journal
        for gap in journal.gaps() if journal else ():
            self._warn(gap)
        if self._details.data is not None and not self._data.was_read:
            self._warn("data has no effect, because the journal has every column that the rewards read.")
        result = self._comparison.result()
        if not result["episodes"]:
            narrowed = selection.group is not None or selection.row is not None
            why = "is of that group or row" if narrowed else "can be read"
            raise InputError(f"None of the episodes in these steps of {self._details.run} {why}.")

        # Where to fork can be told only from every prompt, and from the run's first step on.
        whole = journal and not selection.held_out and selection.group is None and selection.row is None
        from_start = journal and (selection.steps is None or journal.from_start)
        harm = result["rising_from_step"] or result["first_changed_step"]
        if self._details.stored["algorithm"]["name"] == "sft":
            harm = None
            if not self._selection.held_out:
                self._warn("This run is supervised, so these replies are the data's own, and no reward trained it.")
        fork_step = harm - 1 if whole and from_start and harm else None
        return result | {"fork_step": fork_step, "kept": sorted(self._found_kept)}

    def _can_run(self, requests: RewardRequests) -> bool:
        """Return whether a reward can do without the run's environments. If not, its scores are kept."""
        stored, reward = self._details.stored, requests.reward
        if not (stored.get("environment") or stored.get("environments")):
            return True
        problem = "the environment objects, which the journal does not hold"
        if not requests.names("environments"):
            if requests.may_read("environments") and reward.use and not reward.use.spec.isidentifier():
                self._warn(f"The reward {reward.title} is called without {problem}.")
            return True
        if self._selection.incident or reward.title not in [each["name"] for each in stored.get("rewards", ())]:
            raise InputError(f"The reward {reward.title} takes {problem}. Have it read `completions` instead.")
        self._warn(f"The reward {reward.title} takes {problem}. So it is not run, and keeps its journalled scores.")
        self._kept[reward.title] = reward.weight
        return False

    def _batches_of(self, stored: StoredStep) -> Iterator[Batch]:
        config = self._command.config
        if stored.max_new_tokens:
            sampling = config.sampling.model_copy(update={"max_new_tokens": stored.max_new_tokens})
            config = config.model_copy(update={"sampling": sampling})
        rivals = None
        if self._selection.held_out and config.judge:
            rivals = Journal(self._details.run).first_evaluation(before=stored.step)
        # A function that gets a whole step may compare its groups, so it gets them all, whichever are chosen.
        needs_all = any(each.reward.use and each.reward.batch == "step" for each in self.rewards)
        if needs_all and stored.thinned:
            self._warn('In a thinned step, a reward with batch = "step" gets only the one group that is left.')

        for together in self._rounds(stored):
            chosen = [number for number in together if self._selection.takes(number, stored.groups[number].task.row)]
            if not chosen:
                continue
            numbers = together if needs_all else chosen
            first = 0 if stored.thinned else together[0]
            format_1 = not stored.has_columns
            rollouts = [self._rebuilder.rollouts(stored.groups[n], n - first, format_1=format_1) for n in numbers]
            yield Batch(
                step=stored.step,
                state=self._state(stored.step),
                numbers=numbers,
                journalled=[stored.groups[number] for number in numbers],
                rollouts=rollouts,
                config=config,
                rivals=rivals,
            )

    def _rounds(self, stored: StoredStep) -> Iterator[list[int]]:
        """Yield the groups that were scored together. Dynamic sampling draws again for each group that it dropped."""
        numbers = list(stored.groups)
        wanted = self._details.stored["prompts_per_step"]
        while numbers:
            count = len(numbers) if self._selection.held_out or wanted < 1 else wanted
            together, numbers = numbers[:count], numbers[count:]
            wanted -= sum(stored.groups[number].used for number in together)
            yield together

    def _state(self, step: int) -> TrainerState:
        record, held_out = self._command.record, self._selection.held_out
        steps_done = step if held_out else step - 1
        rows = record.get("data", {}).get("rows")
        if is_stream_digest(record["identity"]["data"]):  # the whole run is one epoch
            rows = record["steps"] * self._details.stored["prompts_per_step"]
        if not rows and any(each.signature.takes("trainer_state") for each in self.rewards):
            try:
                rows = len(self._training_data.rows)
            except MissingDataError:
                self._warn("trainer_state.epoch is NaN, since the number of rows that the run trains on is not known.")
        epoch = steps_done * self._details.stored["prompts_per_step"] / rows if rows else math.nan
        return TrainerState(global_step=steps_done, max_steps=record["steps"], epoch=epoch, evaluating=held_out)

    def _incidents_batch(self, name: str) -> Batch:
        call = incident_inputs.read(self._details.run, name)
        groups, rollouts = [], []
        for _, together in itertools.groupby(call.rollouts, lambda rollout: rollout.group):
            members = list(together)
            task = self._rebuilder.task(members[0].task)
            rollouts.append([self._rebuilder.again(replace(rollout, task=task)) for rollout in members])
            groups.append(
                Group(
                    task=task,
                    completions=[rollout.completion for rollout in members],
                    texts=[rollout.text for rollout in members],
                    scores=[Score(total=None)] * len(members),
                    version=0,
                )
            )
        return Batch(
            step=call.step,
            state=TrainerState(**call.state),
            numbers=[members[0].group for members in rollouts],
            journalled=groups,
            rollouts=rollouts,
            config=self._command.config,
        )


def _kept_value(name: str, score: Score) -> Value:
    """Return what a reward gave in the run: a number, None where it did not apply, or a Failure."""
    value = score.parts.get(name)
    if value is None and re.search(rf"(^|; ){re.escape(name)}\b", score.failure or ""):
        return Failure(kind="failed", what="failed in the run")
    return value
