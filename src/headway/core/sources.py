"""Find a model before loading it, and pin down exactly which one it is."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headway.core.errors import InputError, summarize

_MARKERS = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")
_LORA_VARIANTS = ("use_dora", "modules_to_save", "lora_bias", "alora_invocation_tokens", "layer_replication")
_WEIGHTS = (".safetensors", ".bin")
_PROBES, _PROBE_BYTES = 16, 1 << 16


@dataclass(frozen=True, slots=True, kw_only=True)
class Source:
    name: str  # hub name or folder
    revision: str | None  # the commit, for a hub name
    identity: str  # the same for the same model, wherever its folder is moved
    base: Source | None = None  # what it adapts, if it is a LoRA adapter
    rank: int = 0  # and its rank
    variants: tuple[str, ...] = ()  # and the options of PEFT that make it more than a plain LoRA
    model_type: str = ""

    @property
    def root(self) -> Source:
        return self.base or self

    @property
    def with_tokenizer(self) -> Source:
        """An adapter may come with a tokenizer or rely on its base's."""
        return self if os.path.isfile(os.path.join(self.name, "tokenizer_config.json")) else self.root

    @property
    def revisions(self) -> dict[str, str]:
        own = {self.name: self.revision} if self.revision else {}
        return own | (self.base.revisions if self.base else {})

    def load(self, kind: Any, **options: Any) -> Any:
        """Call from_pretrained on a transformers or peft class."""
        return kind.from_pretrained(self.name, revision=self.revision, **options)


@dataclass(frozen=True, slots=True, kw_only=True)
class Sources:
    policy: Source
    tokenizer: Source
    critic: Source | None = None


def no_hub_kernels() -> dict[str, str]:
    """Return the environment for a process that loads a model. `models.hub_kernels` says why."""
    return {"USE_HUB_KERNELS": os.environ.get("USE_HUB_KERNELS", "NO")}


def locate(name: str, setting: str, pinned: Mapping[str, str] | None = None) -> Source:
    """Return the source that a setting names, at the pinned commit if there is one. Raises InputError."""
    pinned = pinned or {}
    if os.path.isabs(name) or os.path.isdir(name):
        marker = _in_folder(Path(name), setting)
        revision, identity = None, _digest(Path(name))
    else:
        marker = _on_hub(name, pinned.get(name), setting)
        revision, identity = marker.parent.name, name
    if marker.name != "adapter_config.json":
        return Source(name=name, revision=revision, identity=identity, model_type=_model_type(marker))
    try:
        adapter = json.loads(marker.read_bytes())
        base_name, rank = str(adapter["base_model_name_or_path"]), int(adapter.get("r", 0))
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{setting}: {marker} does not name a base model in base_model_name_or_path.") from None
    base = locate(base_name, f"the base model of the adapter {name}", pinned)
    variants = tuple(option for option in _LORA_VARIANTS if adapter.get(option))
    identity = f"{identity} on {base.identity}"
    return Source(name=name, revision=revision, identity=identity, base=base, rank=rank, variants=variants)


def _model_type(config: Path) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):  # loading it will name what is wrong
        return str(json.loads(config.read_bytes())["model_type"])
    return ""


def _in_folder(folder: Path, setting: str) -> Path:
    if not folder.is_dir():
        raise InputError(f"{setting}: there is no folder {folder}.")
    for name in _MARKERS:
        if (folder / name).is_file():
            return folder / name
    hint = f"Use {folder / 'final'}, or `headway export` it." if (folder / "run.json").exists() else ""
    hint = "Turn it into a model with `headway export`." if (folder / "checkpoint.json").exists() else hint
    raise InputError(f"{setting}: {folder} has no config.json. {hint or 'Give a folder made by save_pretrained.'}")


def _on_hub(name: str, revision: str | None, setting: str) -> Path:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import RemoteEntryNotFoundError

    cause = "it has no config.json"
    for marker in _MARKERS:
        try:
            return Path(hf_hub_download(name, marker, revision=revision))
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:
            cause = summarize(error).partition(". ")[0]
            break
    raise InputError(
        f'{setting}: "{name}" is not a folder, and the Hugging Face hub did not provide it ({cause}). '
        "Check the spelling and the network; a private or gated model needs HF_TOKEN."
    )


def _digest(folder: Path) -> str:
    """Hash evenly spaced pieces of the weights, which tells models apart without reading them whole."""
    digest = hashlib.sha256()
    paths = [path for path in sorted(folder.iterdir()) if path.suffix in _WEIGHTS] or sorted(folder.glob("token*.json"))
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for probe in range(_PROBES):
                file.seek(size * probe // _PROBES)
                digest.update(file.read(_PROBE_BYTES))
    return digest.hexdigest()[:16]
