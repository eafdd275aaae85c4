"""What an algorithm's file declares, and the signatures of its parts."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from headway.types import Completion, Floats, Group

if TYPE_CHECKING:  # the controller reads the presets too, and it has no torch
    from torch import Tensor

    from headway.config.algorithm import Algorithm


@dataclass(frozen=True, slots=True, eq=False)
class ShapedReward:
    """One episode's reward after clipping, scaling and any KL penalty. The arrays have one value a trained token."""

    total: float
    per_token: Floats  # adds up to `total`; whatever belongs to no particular token lies on the last
    values: Floats | None = None  # the critic's predictions, if there is a critic


@dataclass(frozen=True, slots=True, kw_only=True, eq=False)
class LossInputs:
    """The trained tokens of a micro-batch, one completion after another. Every tensor is float [tokens]."""

    logprobs: Tensor  # under the policy being trained, with their gradient
    old_logprobs: Tensor  # under the policy as it was before this step's first update
    ratio: Tensor  # π/π_old, of the token or of its completion, as `algorithm.ratio` says
    advantages: Tensor


AdvantageEstimator = Callable[[list[list[ShapedReward]], "Algorithm"], list[Floats]]
"""Take a step's rewards, a list for each group. Return each episode's advantages, one a trained token."""

PolicyLoss = Callable[[LossInputs, "Algorithm"], tuple["Tensor", "Tensor | None"]]
"""Return each token's loss, and whether it was clipped (None if the loss never clips).

A token whose advantage is 0 must have no gradient, because such completions are not run at all.
"""


@dataclass(frozen=True, slots=True, kw_only=True)
class Preset:
    """An algorithm: the settings that its name fills in, and any parts that it adds to those of the others.

    Settings choose the parts, so a part works under any preset. `advantages` and `losses` are chosen by their names.
    The other three are always called, and do nothing unless a setting turns them on.
    """

    name: str
    settings: Mapping[str, Any] = field(default_factory=dict)  # its defaults for the `algorithm` table
    kl_place: Literal["loss", "reward"] = "loss"  # its default for `kl.place`
    supervised: bool = False  # whether its completions are the data's, instead of being sampled and scored

    advantages: Mapping[str, AdvantageEstimator] = field(default_factory=dict)
    losses: Mapping[str, PolicyLoss] = field(default_factory=dict)
    drops_group: Callable[[Group, Algorithm], bool] | None = None  # another prompt is then sampled in its place
    masks_completion: Callable[[Completion, Algorithm], bool] | None = None  # it still counts in its group's baseline
    # By name: what to add to a completion's reward in training, or None. The int is `sampling.max_new_tokens`.
    reward_terms: Mapping[str, Callable[[Completion, Algorithm, int], float | None]] = field(default_factory=dict)
