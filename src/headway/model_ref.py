"""Find a model before loading it, and pin down exactly which one it is."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from headway.errors import InputError
from headway.utils.text import summarize

_MARKERS = ("config.json", "adapter_config.json", "tokenizer_config.json", "tokenizer.json")
_LORA_VARIANTS = (
    "use_dora", "modules_to_save", "lora_bias", "alora_invocation_tokens", "layer_replication", "target_parameters",
    "trainable_token_indices",
)  # fmt: skip
_WEIGHTS = (".safetensors", ".bin")
_BESIDE_WEIGHTS = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)
# How many pieces of each file are hashed, and their size in bytes.
_SPARSE = (16, 1 << 16)
_DENSE = (512, 1 << 11)


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelRef:
    """Says where a model, adapter or tokenizer is and exactly which one it is, so that every process loads the same."""

    name: str  # hub name or folder
    revision: str | None  # the commit, for a hub name
    identity: str  # the same for the same model, wherever its folder is moved
    base: ModelRef | None = None  # what it adapts, if it is a LoRA adapter
    rank: int = 0  # and its rank
    variants: tuple[str, ...] = ()  # and the options of PEFT that make it more than a plain LoRA
    model_type: str = ""
    has_tokenizer: bool = False
    contents: Mapping[str, str] = field(default_factory=dict, compare=False)  # of a folder: a hash for each part
    stamp: str = ""  # of a folder: its files' sizes and times, which spare hashing them again

    @property
    def root(self) -> ModelRef:
        """The base model of an adapter, or else this model."""
        return self.base or self

    @property
    def with_tokenizer(self) -> ModelRef:
        """The model to load the tokenizer from. An adapter may come with a tokenizer or rely on its base's."""
        return self if self.has_tokenizer else self.root

    @property
    def revisions(self) -> dict[str, str]:
        """The commit of this model and of its base, by hub name."""
        own = {self.name: self.revision} if self.revision else {}
        return own | (self.base.revisions if self.base else {})

    def load(self, kind: Any, **options: Any) -> Any:
        """Call from_pretrained on a transformers or peft class. Raises InputError if the folder has changed."""
        self.verify()
        if self.base and self.revision and kind.__name__ == "AutoTokenizer":
            from transformers import AutoConfig

            # It would look for a config.json, which an adapter lacks. Offline, that is an error.
            options["config"] = self.root.load(AutoConfig, trust_remote_code=options.get("trust_remote_code"))
        return kind.from_pretrained(self.name, revision=self.revision, **options)

    def existing_files(self, names: Sequence[str]) -> list[Path]:
        """Return those of these files that the model has, downloading them if need be."""
        from transformers.utils.hub import cached_file

        # Offline, a file that is not cached counts as missing.
        quietly = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        found = [cached_file(self.name, name, revision=self.revision, **quietly) for name in names]
        return [Path(path) for path in found if path]

    def verify(self) -> None:
        """Raise InputError unless the folder still holds what it did when it was located."""
        folder = Path(self.name)
        if not self.contents or _stamp(folder) == self.stamp:
            return
        found = _contents(folder) if folder.is_dir() else {}
        changed = [part for part in {**self.contents, **found} if found.get(part) != self.contents.get(part)]
        if changed:
            raise InputError(
                f"The model in {folder} has changed since this run began ({', '.join(changed)}). "
                "Put the original files back, and run the same command."
            )


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelRefs:
    """The models that a learner loads. `critic` is given only if that is a model of its own."""

    policy: ModelRef
    tokenizer: ModelRef
    critic: ModelRef | None = None
    teacher: ModelRef | None = None  # in a process of its own, for which a learner leaves room


def no_hub_kernels() -> dict[str, str]:
    """Return the environment for a process that loads a model. `models.hub_kernels` says why."""
    return {"USE_HUB_KERNELS": os.environ.get("USE_HUB_KERNELS", "NO")}


def locate(name: str, setting: str, pinned: Mapping[str, str] | None = None) -> ModelRef:
    """Find the model that a setting names, at the pinned commit if there is one. Raises InputError."""
    pinned = pinned or {}
    if os.path.isabs(name) or os.path.isdir(name):
        folder = _result_if_run(Path(name), setting)
        name = name if folder == Path(name) else str(folder)
        marker = _in_folder(folder, setting)
        ref = ModelRef(
            name=name,
            revision=None,
            identity=_digest(folder, *_SPARSE),
            has_tokenizer=(folder / "tokenizer_config.json").is_file(),
            stamp=_stamp(folder),
            contents=_contents(folder),
        )
    else:
        marker = _on_hub(name, pinned.get(name), setting)
        ref = ModelRef(name=name, revision=marker.parent.name, identity=name)
    if marker.name != "adapter_config.json":
        return replace(ref, model_type=_model_type(marker))
    if ref.revision:
        ref = replace(ref, has_tokenizer=_hub_has(ref, "tokenizer_config.json"))
    try:
        adapter = json.loads(marker.read_bytes())
        base_name = str(adapter["base_model_name_or_path"])
        rank = int(adapter.get("r", 0))
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{setting}: {marker} does not name a base model in base_model_name_or_path.") from None
    base = locate(base_name, f"the base model of the adapter {name}", pinned)
    variants = tuple(option for option in _LORA_VARIANTS if adapter.get(option))
    return replace(ref, identity=f"{ref.identity} on {base.identity}", base=base, rank=rank, variants=variants)


def _result_if_run(folder: Path, setting: str) -> Path:
    """Return a run's final/, or any other folder as it is. Raises InputError if the run has not finished."""
    if not (folder / "run.json").is_file() or any((folder / name).is_file() for name in _MARKERS):
        return folder
    status = folder / "status.json"
    being_extended = status.is_file() and b'"state": "finished"' not in status.read_bytes()
    if being_extended or not (folder / "final").is_dir():
        raise InputError(f"{setting}: the run {folder} has not finished. Let it, or `headway export` one of its steps.")
    return folder / "final"


def _model_type(config: Path) -> str:
    with contextlib.suppress(ValueError, LookupError, TypeError):  # loading it will name what is wrong
        return str(json.loads(config.read_bytes())["model_type"])
    return ""


def _in_folder(folder: Path, setting: str) -> Path:
    """Return the first file of _MARKERS that the folder has. Raises InputError."""
    if not folder.is_dir():
        raise InputError(f"{setting}: there is no folder {folder}.")
    for name in _MARKERS:
        if (folder / name).is_file():
            return folder / name
    if (folder / "checkpoint.json").exists():
        hint = "Turn it into a model with `headway export`."
    else:
        hint = "Give a folder made by save_pretrained."
    raise InputError(f"{setting}: {folder} has no config.json. {hint}")


def _on_hub(name: str, revision: str | None, setting: str) -> Path:
    """Download the first file of _MARKERS that the hub's model has, and return its path. Raises InputError."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError

    cause = "it has no config.json"
    for marker in _MARKERS:
        try:
            return Path(hf_hub_download(name, marker, revision=revision))
        except RemoteEntryNotFoundError:
            continue
        except Exception as error:
            cause = summarize(error).partition(". ")[0]
            if isinstance(error, LocalEntryNotFoundError):  # offline, where the cache may have another marker
                for other in _MARKERS:
                    cached = try_to_load_from_cache(name, other, revision=revision)
                    if isinstance(cached, str):
                        return Path(cached)
            break
    raise InputError(
        f'{setting}: "{name}" is not a folder, and the Hugging Face hub did not provide it ({cause}). '
        "Check the spelling and the network; a private or gated model needs HF_TOKEN."
    )


def _hub_has(ref: ModelRef, file: str) -> bool:
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return bool(hf_hub_download(ref.name, file, revision=ref.revision))
    except EntryNotFoundError:  # it has none, or we are offline and none is cached
        return False
    except Exception as error:
        raise InputError(f"The hub did not say whether {ref.name} has a {file}: {summarize(error)}") from None


def _contents(folder: Path) -> dict[str, str]:
    """Return a hash of the weights, and one of each config and tokenizer file."""
    small = {name: folder / name for name in _BESIDE_WEIGHTS if (folder / name).is_file()}
    hashes = {name: hashlib.sha256(path.read_bytes()).hexdigest()[:16] for name, path in small.items()}
    return {"weights": _digest(folder, *_DENSE)} | hashes


def _stamp(folder: Path) -> str:
    """Return the files' names, sizes and times, as a cheap way to see that nothing has changed."""
    with contextlib.suppress(OSError):
        stats = {path.name: path.stat() for path in sorted(folder.iterdir())}
        return repr([(name, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in stats.items()])
    return "missing"


def _digest(folder: Path, probes: int, probe_bytes: int) -> str:
    """Hash evenly spaced pieces of the weights, which tells models apart without reading them whole.

    run.json names a model by the sparse hash. The dense one also sees a change to a few layers, as by a merged LoRA.
    """
    digest = hashlib.sha256()
    paths = [path for path in sorted(folder.iterdir()) if path.suffix in _WEIGHTS]
    if not paths:  # a folder with only a tokenizer
        paths = sorted(folder.glob("token*.json"))
    for path in paths:
        size = path.stat().st_size
        with path.open("rb") as file:
            for probe in range(probes):
                file.seek(size * probe // probes)
                digest.update(file.read(probe_bytes))
    return digest.hexdigest()[:16]
