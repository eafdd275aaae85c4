"""Choose the episodes and the tokens of a step that are trained on."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from headway.algorithms import registry
from headway.types import RolloutBatch, Score, TrainingSample

if TYPE_CHECKING:
    from headway.config.algorithm import Algorithm


def training_samples(batch: RolloutBatch, settings: Algorithm) -> tuple[list[TrainingSample], list[Score]]:
    """Return a sample for each episode that has something to teach, and beside it that episode's score.

    That is a reward, a teacher's log-probs, or being the data's own. An episode whose reward failed is in neither the
    baseline nor the loss. A masked one is still in the baseline.
    """
    samples, scores = [], []
    comparable = not (batch.metadata.renormalised or settings.supervised)  # the sampler's log-probs with the learner's
    for number, group in enumerate(batch.groups):
        for completion, score in zip(group.completions, group.scores, strict=True):
            taught = completion.teacher_logprobs
            needs_no_reward = (settings.supervised or taught is not None) and not score.failure
            if not group.used or (score.total is None and not needs_no_reward):
                continue
            masked = registry.masks_completion(completion, settings)
            loss_mask = np.zeros_like(completion.sampled) if masked else completion.sampled
            sample = replace(
                TrainingSample.of(number, group.task, completion),
                loss_mask=loss_mask,
                stale=group.version < batch.metadata.step - 1,
                sampler_logprobs=completion.logprobs[loss_mask] if comparable else None,
                teacher_logprobs=None if taught is None else taught[loss_mask],
            )
            samples.append(sample)
            scores.append(score)
    return samples, scores
