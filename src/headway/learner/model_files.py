"""The files beside a checkpoint's weights that a result needs too: its processor's, and any code of its own."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from headway.model_ref import ModelRef
from headway.models import processor
from headway.models.anatomy import is_multimodal
from headway.store import files

PROCESSOR_CONFIGS = (*processor.CONFIG_FILES, "video_preprocessor_config.json")
_TEMPLATE = "chat_template.json"  # where older processors keep theirs; a tokenizer does not read it


def read(model_ref: ModelRef, model: Any, *, with_template: bool) -> dict[str, bytes]:
    """Return the files by name. They are copied, since transformers cannot load most processors without torchvision.

    An adapter's own processor wins over its base's. Without `with_template` its chat template is left out, since it
    would win over the user's.
    """
    names = (*PROCESSOR_CONFIGS, _TEMPLATE) if with_template else PROCESSOR_CONFIGS
    paths: list[Path] = []
    if is_multimodal(model):
        paths = model_ref.existing_files(names)
        if model_ref.base and not paths:
            paths = model_ref.base.existing_files(names)
    if getattr(model.config, "auto_map", None):
        for config in model_ref.root.existing_files(("config.json",)):
            paths += config.parent.glob("*.py")
    return {path.name: path.read_bytes() for path in paths}


def write(contents: dict[str, bytes], tokenizer: Any, folder: Path) -> None:
    """Write the files and the tokenizer, which gets the processor's chat template if it has none."""
    if not tokenizer.chat_template and _TEMPLATE in contents:
        tokenizer.chat_template = json.loads(contents[_TEMPLATE])["chat_template"]
    tokenizer.save_pretrained(folder)
    for name, data in contents.items():
        files.write_durably(folder / name, data)
