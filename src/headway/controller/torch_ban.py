"""Keep torch out of the controller, where the tokenizer loads in a third of the time without it."""

from __future__ import annotations

import sys
from pathlib import Path

from headway.model_ref import ModelRef
from headway.store.files import read_json


def impose() -> None:
    sys.modules["torch"] = None  # type: ignore[assignment]


def lift_for_pictures(model: ModelRef) -> None:
    """Allow torch if the model has a vision tower, since some processors cannot prepare a picture without it.

    Call this before transformers is imported, which looks for torch only once.
    """
    if sys.modules.get("torch", True) is None and "vision_config" in (read_json(_config_file(model)) or {}):
        del sys.modules["torch"]


def _config_file(model: ModelRef) -> Path:
    if not model.revision:
        return Path(model.name, "config.json")
    from huggingface_hub import try_to_load_from_cache

    return Path(str(try_to_load_from_cache(model.name, "config.json", revision=model.revision)))
