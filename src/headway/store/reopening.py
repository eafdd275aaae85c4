"""A run's stored settings, as `eval`, `export` and a replay need them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from headway.config import settings as schema
from headway.config import unused
from headway.config.config import Config
from headway.config.settings import Settings
from headway.errors import InputError
from headway.store.folder import RunFolder
from headway.store.settings import restored
from headway.utils import machine

_MULTI_TURN = ("tools", "mcp", "agent", "environment", "environments")
_UNUSED_IN_EVAL = ("sampler", "max_lag", "trackers", "cluster", "early_stop")
_NO_EFFECT_ON_WEIGHTS = (
    *_MULTI_TURN,
    "judge",
    "eval",
    "early_stop",
    "sampler",
    "max_lag",
    "trackers",
    "system_prompt",
    "chat_template_args",
)


def to_evaluate(folder: RunFolder, given: Mapping[str, Any]) -> Settings:
    """Return the run's settings under the given ones, with its held-out rows as `data`. Raises InputError."""
    stored = {name: value for name, value in folder.settings().items() if name not in _UNUSED_IN_EVAL}
    held_out = stored.pop("eval", {})
    if "data" not in given:
        if not held_out:
            raise InputError(f"{folder.path} has no held-out data. Name some with `data`.")
        stored["eval"] = held_out
        if "data" in held_out:
            stored["data"] = held_out["data"]
    # Markers in what the user replaces do not matter, and the user's own values hold none.
    replaced = {name for name, value in given.items() if name == "data" or not isinstance(value, dict)}
    stored = restored({name: x for name, x in stored.items() if name not in replaced or name in unused.SHAPE})
    settings = schema.overlay(stored, given)
    evaluating(settings)  # so that a misspelt name is refused, even in a table that the checkpoint decides
    return settings | {name: stored.get(name) for name in unused.SHAPE}


def evaluating(settings: Settings) -> Config:
    """Validate settings for an evaluation. Unless `eval` names its own rows, all of `data` is evaluated."""
    return schema.validate(_with_held_out(settings))


def of_weights(folder: RunFolder, given: Mapping[str, Any]) -> Settings:
    """Return the settings that shape the weights. Rewards, tools and data need not exist for these to be valid."""
    stored = folder.settings()
    stand_ins = {"data": "<none>", "rewards": ["length"], "out": str(folder.path)}
    if any(stored.get(name) for name in _MULTI_TURN):  # turns make sequences longer, which the memory plan must know
        stand_ins["tools"] = ["<tool>"]
    settings = {name: value for name, value in stored.items() if name not in _NO_EFFECT_ON_WEIGHTS} | stand_ins
    return restored(schema.overlay(settings, given))


def on_this_machine(settings: Settings) -> Settings:
    """Return the settings with their devices, or with this machine's defaults if it does not have those."""
    cluster = settings["cluster"]
    critic = settings.get("critic", {})
    gpus = len(machine.gpus())
    named = [device for device in (settings["device"], critic.get("device", "")) if device.startswith("cuda")]
    indices = [int(device.partition(":")[2] or 0) for device in named]
    wanted = max(indices) + 1 if indices else 0
    if named or (gpus and settings["device"] == "auto"):
        wanted = max(wanted, cluster.get("learners", 1))
    if wanted <= gpus and not cluster.get("ray"):
        return settings
    local = settings | {"device": "auto", "cluster": {}}
    if critic:
        local["critic"] = critic | {"device": None}
    return local


def _with_held_out(settings: Settings) -> Settings:
    held_out = settings.get("eval", {})
    if "data" not in settings or not isinstance(held_out, dict) or held_out.keys() & {"data", "share"}:
        return settings
    return settings | {"eval": held_out | {"data": settings["data"]}}
