"""The data's own completions, as groups and as a held-out loss."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from headway import content
from headway.controller.update import as_sequences, run_models
from headway.data.renderer import Renderer
from headway.learner.client.client import LearnerClient
from headway.types import Floats, Group, Score, Task, TrainingSample, last_reply


def as_groups(tasks: Sequence[Task], renderer: Renderer, version: int) -> list[Group]:
    """Return a group of one, with no reward, for each task that has a demonstration."""
    groups = []
    for task in tasks:
        if (completion := task.demonstration) is None:
            continue
        if completion.messages:
            text = content.text_of(last_reply(completion.messages).get("content"))
        else:
            text = renderer.decode(completion.ids.tolist(), special_tokens=False).rstrip("\n")
        groups.append(
            Group(task=task, completions=[completion], texts=[text], scores=[Score(total=None)], version=version)
        )
    return groups


async def held_out_loss(learner: LearnerClient, groups: Sequence[Group]) -> tuple[float, dict[str, float]]:
    """Return the completions' negative log-likelihood, averaged over their trained tokens: in all, and by set."""
    samples = [TrainingSample.of(number, group.task, group.completions[0]) for number, group in enumerate(groups)]
    by_sample = as_sequences(samples)
    sequences = [sequence for own in by_sample for sequence in own]
    outputs = await run_models(learner, sequences, "the held-out loss", temperature=1.0)
    by_set = defaultdict[str, list[Floats]](list)
    for group, own in zip(groups, by_sample, strict=True):
        by_set[str(group.task.eval_set)] += [outputs[sequence]["old_logprobs"] for sequence in own]

    def loss(logprobs: list[Floats]) -> float:
        return -float(np.concatenate(logprobs).mean(dtype=float))

    return loss([each for own in by_set.values() for each in own]), {name: loss(own) for name, own in by_set.items()}
