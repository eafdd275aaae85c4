"""What a run carries from one step to the next."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from typing import Any

from headway.algorithms.pass_rates import PassRates
from headway.algorithms.statistics import RunningMoments
from headway.events import Metrics
from headway.types import DataCursor


@dataclass(frozen=True, slots=True, kw_only=True)
class TrainingState:
    """All that a checkpoint holds beside the weights and the optimizer."""

    step: int = 0
    cursor: DataCursor = field(default_factory=DataCursor)
    kl_coef: float
    reward_moments: RunningMoments = field(default_factory=RunningMoments)
    pass_rates: PassRates = field(default_factory=PassRates)  # empty unless the curriculum is adaptive
    metrics: Metrics = field(default_factory=dict)  # this step's, in case its line of metrics.jsonl is ever torn

    def stored(self) -> dict[str, Any]:
        """Return it as checkpoint.json holds it."""
        return {
            "step": self.step,
            "position": asdict(self.cursor),
            "kl_coef": self.kl_coef,
            "rewards": asdict(self.reward_moments),
            "pass_rates": self.pass_rates.stored(),
            "line": self.metrics,
        }

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> TrainingState:
        return cls(
            step=stored["step"],
            cursor=DataCursor(**stored["position"]),
            kl_coef=stored["kl_coef"],
            reward_moments=RunningMoments(**stored["rewards"]),
            pass_rates=PassRates.from_stored(stored["pass_rates"]) if "pass_rates" in stored else PassRates(),
            metrics=stored["line"],
        )
