"""What a run carries from one step to the next."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from headway.algorithms.statistics import RunningMoments
from headway.events import Metrics
from headway.types import DataCursor


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingState:
    """All that a checkpoint holds beside the weights and the optimizer. The field names are part of its format."""

    step: int = 0
    position: DataCursor = field(default_factory=DataCursor)
    kl_coef: float
    rewards: RunningMoments = field(default_factory=RunningMoments)
    line: Metrics = field(default_factory=dict)  # this step's metrics, in case that line of metrics.jsonl is ever torn

    def stored(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> TrainingState:
        nested: dict[str, Any] = {
            "position": DataCursor(**stored["position"]),
            "rewards": RunningMoments(**stored["rewards"]),
        }
        return cls(**stored | nested)
