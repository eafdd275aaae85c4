"""Reinforcement learning for language models that never hangs silently."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from headway.errors import GaveUpError, HeadwayError, InputError, StoppedError

if TYPE_CHECKING:
    from pathlib import Path

    from headway.api.evaluate import evaluate
    from headway.api.export import export
    from headway.api.train import start, train
    from headway.config.agents import Episodes, Judge, Mcp, Tool
    from headway.config.algorithm import KL, Algorithm, Critic
    from headway.config.evaluation import Eval
    from headway.config.scale import Cluster, Sampler
    from headway.config.stopping import EarlyStop
    from headway.config.tables import (
        Checkpoint,
        Deadlines,
        Features,
        Lora,
        Memory,
        Notify,
        Optimizer,
        Recovery,
        Reward,
        Sampling,
        UserCode,
    )
    from headway.config.teacher import Teacher
    from headway.config.trackers import Tracker
    from headway.episode import Episode
    from headway.run import Run

__version__ = "0.1.0"
__all__ = [
    "KL",
    "Algorithm",
    "Checkpoint",
    "Cluster",
    "Critic",
    "Deadlines",
    "EarlyStop",
    "Episode",
    "Episodes",
    "Eval",
    "Features",
    "GaveUpError",
    "HeadwayError",
    "InputError",
    "Judge",
    "Lora",
    "Mcp",
    "Memory",
    "Notify",
    "Optimizer",
    "Recovery",
    "Reward",
    "Run",
    "Sampler",
    "Sampling",
    "StoppedError",
    "Teacher",
    "Tool",
    "Tracker",
    "UserCode",
    "evaluate",
    "export",
    "open_run",
    "start",
    "train",
]

# Every process of a run imports this package, so its names load only when they are first used.
_MODULES = {
    "train": "api.train",
    "start": "api.train",
    "evaluate": "api.evaluate",
    "export": "api.export",
    "Run": "run",
    "Episode": "episode",
}


def open_run(path: str | Path) -> Run:
    """Open a run folder to read it, while it trains or afterwards. Raises InputError if it is not one."""
    from headway.run import Run

    return Run(path)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'headway' has no attribute '{name}'")
    module = _MODULES.get(name, "config.config")  # the other names are tables of settings
    return getattr(importlib.import_module(f"headway.{module}"), name)


def __dir__() -> list[str]:
    return __all__
