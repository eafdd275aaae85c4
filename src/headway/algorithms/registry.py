"""Find the files in `presets/`, and look up the parts that they declare."""

from __future__ import annotations

import functools
import importlib
import pkgutil
from typing import TYPE_CHECKING

from headway.algorithms import presets as preset_package
from headway.algorithms.preset import AdvantageEstimator, PolicyLoss, Preset
from headway.types import Completion, Group

if TYPE_CHECKING:
    from headway.config.algorithm import Algorithm


@functools.cache
def presets() -> dict[str, Preset]:
    """Return the `PRESET` of every file, by its name."""
    found = {}
    for file in pkgutil.iter_modules(preset_package.__path__):
        preset = importlib.import_module(f"{preset_package.__name__}.{file.name}").PRESET
        found[preset.name] = preset
    return found


def advantage_estimators() -> dict[str, AdvantageEstimator]:
    """Return what `algorithm.advantage` may name."""
    return {name: part for preset in presets().values() for name, part in preset.advantages.items()}


def losses() -> dict[str, PolicyLoss]:
    """Return what `algorithm.loss` may name."""
    return {name: part for preset in presets().values() for name, part in preset.losses.items()}


def keeps_group(group: Group, settings: Algorithm) -> bool:
    """Return whether a scored group is learned from. One in which every episode failed never is."""
    if group.failed == len(group.scores):
        return False
    return not any(preset.drops_group and preset.drops_group(group, settings) for preset in presets().values())


def masks_completion(completion: Completion, settings: Algorithm) -> bool:
    """Return whether a completion's tokens are left out of the loss."""
    masks = [preset.masks_completion for preset in presets().values() if preset.masks_completion]
    return any(mask(completion, settings) for mask in masks)


def reward_terms(completion: Completion, settings: Algorithm, max_new_tokens: int) -> dict[str, float]:
    """Return what the algorithm adds to a completion's reward, by name."""
    terms = {}
    for preset in presets().values():
        for name, term in preset.reward_terms.items():
            value = term(completion, settings, max_new_tokens)
            if value is not None:
                terms[name] = value
    return terms


def reward_term_names() -> set[str]:
    return {name for preset in presets().values() for name in preset.reward_terms}
