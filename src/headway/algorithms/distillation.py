"""On-policy distillation (Agarwal et al., 2023): the student samples, and a teacher grades each token.

A token's advantage is log teacher − log student. Its mean is minus an estimate of KL(student ‖ teacher), which the
policy gradient therefore lowers. It needs only the teacher's log-prob of the sampled token, so a server can give it.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from headway.types import Floats, TrainingSample


def needs_old_logprobs(sample: TrainingSample) -> bool:
    """Return whether the sampler's log-probs cannot stand for those of the student that is being updated."""
    return sample.sampler_logprobs is None or sample.stale


def advantages(sample: TrainingSample) -> Floats:
    """Return log teacher − log student for each trained token."""
    return -_log_ratio(sample, sample.old_logprobs if needs_old_logprobs(sample) else sample.sampler_logprobs)


def teacher_kl(samples: Sequence[TrainingSample]) -> float | None:
    """Return the estimate of the KL in nats a token, for the weights that sampled. None if no token was graded."""
    ratios = [
        _log_ratio(sample, sample.old_logprobs if sample.sampler_logprobs is None else sample.sampler_logprobs)
        for sample in samples
        if sample.teacher_logprobs is not None
    ]
    return float(np.concatenate(ratios).mean()) if any(map(len, ratios)) else None


def _log_ratio(sample: TrainingSample, student: Floats | None) -> Floats:
    if not sample.trained_tokens:
        return np.zeros(0)
    assert student is not None and sample.teacher_logprobs is not None
    ratio: Floats = student.astype(float) - sample.teacher_logprobs
    return ratio
