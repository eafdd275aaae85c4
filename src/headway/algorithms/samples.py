"""Choose the episodes and the tokens of a step that are trained on."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from headway.algorithms import registry
from headway.types import RolloutBatch, Score, TrainingSample

if TYPE_CHECKING:
    from headway.config.algorithm import Algorithm


def training_samples(batch: RolloutBatch, settings: Algorithm) -> tuple[list[TrainingSample], list[Score]]:
    """Return a sample for each episode that has a reward, and beside it that episode's score.

    An episode with no reward is in neither the baseline nor the loss. A masked one is still in the baseline.
    """
    samples, scores = [], []
    for number, group in enumerate(batch.groups):
        for completion, score in zip(group.completions, group.scores, strict=True):
            if not group.used or score.total is None:
                continue
            masked = registry.masks_completion(completion, settings)
            loss_mask = np.zeros_like(completion.sampled) if masked else completion.sampled
            sample = TrainingSample(
                group=number,
                prompt_ids=group.task.prompt_ids,
                prompt_pictures=group.task.pictures,
                ids=completion.ids,
                pictures=completion.pictures,
                loss_mask=loss_mask,
                segments=completion.segments,
                sampler_logprobs=None if batch.metadata.renormalised else completion.logprobs[loss_mask],
            )
            samples.append(sample)
            scores.append(score)
    return samples, scores
