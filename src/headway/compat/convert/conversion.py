"""The working of a conversion: a peer's settings are taken one by one, so that each is accounted for."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import tomli_w

from headway.config.trackers import CLIENTS
from headway.errors import InputError
from headway.store.settings import storable
from headway.utils.text import REDACTED, printable, shorten

_NOT_NEEDED = (
    r"vllm|rollout\.(name|mode|free_cache|enforce|enable_chunked|max_num|load_format|dtype)|gpu_memory|tensor_\w*parallel|"
    r"sleep_level|offload|deepspeed|fsdp|zero_stage|micro_batch|max_token_len|use_dynamic_bsz|remove_padding|chunk_size|"
    r"(val|eval)_batch_size|gradient_checkpointing|num_workers|num_proc|logg?(ing|er|_)|project|experiment_name|run_name|"
    r"hdfs|model_type|attn_impl|padding_side|ddp_|\.pipeline$|\.trainer$|do_sample|save_(steps|freq|strategy|best|only)|"
    r"checkpoint_interval|val_before_train|eval_strategy|do_eval|overwrite_output_dir|use_hf|(optimizer|method)\.name"
)


def as_flag(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise ValueError
    return str(value).lower() in ("true", "1")


def as_list(value: Any) -> list[Any]:
    if isinstance(value, str) and value.startswith("["):
        return [part.strip(" '\"") for part in value.strip("[]").split(",")]
    return value if isinstance(value, list) else [value]


class Conversion:
    def __init__(self, peer: str, given: Mapping[str, Any], devices: int | None) -> None:
        self.peer, self._given, self._devices = peer, dict(given), devices
        self._used: set[str] = set()
        self._sources: list[str] = []  # what has been read since the last setting was written
        self._settings: dict[str, tuple[Any, str]] = {}
        self.unsupported: dict[str, str] = {}
        self.to_do: list[str] = []

    def get(self, names: str, kind: Callable[[Any], Any] = str, default: Any = None) -> Any:
        """Return the first of these settings that is given, or else the peer's default."""
        for name in names.split():
            self._used.add(name)
            if (value := self._given.get(name)) is not None and value not in ("null", "None"):
                self._sources.append(name)
                try:
                    return kind(value)
                except (ValueError, TypeError):
                    unset = " Set that variable at the top of the text." * ("$" in str(value))
                    raise InputError(f"{name} is {shorten(repr(value), 80)}, which cannot be read.{unset}") from None
        self._sources += [f"the default {names.split()[0]}"] if default not in (None, []) else []
        return default

    def devices(self) -> int:
        if not self._devices or self._devices < 1:
            raise InputError(
                f"{self.peer}'s batch sizes are for each device. Say how many it trained on, with --devices."
            )
        self._sources.append(f"{self._devices} devices")
        return self._devices

    def put(self, name: str, value: Any) -> None:
        if value is not None:
            self._settings[name] = value, ", ".join(dict.fromkeys(self._sources))
        self._sources = []

    def carry(self, name: str, names: str, kind: Callable[[Any], Any] = str, default: Any = None) -> Any:
        self._sources = []
        self.put(name, value := self.get(names, kind, default))
        return value

    def choose(self, names: str, options: Mapping[str, Any], default: str) -> Any:
        """Return what a named choice means here. One that we lack is listed, and the default used."""
        if (choice := str(self.get(names, str, default)).lower()) not in options:
            self.unsupported[next(name for name in names.split() if name in self._given)] = f"{default} is used instead"
        return options.get(choice, options[default])

    def trackers(self, names: str, project: str, run_name: str) -> None:
        self._sources = []
        asked = [str(name).lower() for name in self.get(names, as_list, [])]
        if others := [name for name in asked if name not in (*CLIENTS, "console", "none")]:
            self.unsupported[names] = f"there is no tracker {', '.join(others)}"
        if known := [name for name in asked if name in CLIENTS]:
            details = {"project": self.get(project), "run_name": self.get(run_name)}
            self.put("trackers", [{"name": name} | {key: x for key, x in details.items() if x} for name in known])

    def require(self, name: str, value: Any, placeholder: Any, what: str) -> None:
        self.put(name, value or placeholder)
        self.to_do += [] if value else [f"{name}: {what}"]

    def text(self) -> str:
        def comment(text: str) -> str:
            return f"# {printable(' '.join(text.split()))}"

        def shown(name: str) -> str:
            # Nothing computes with a comment, so any key or token is hidden, however harmless it looks.
            value = REDACTED if name.lower().endswith(("key", "token")) else storable(self._given[name], name)
            return f"{name} = {shorten(str(value), 60)}"

        unset = sorted(set(re.findall(r"\$\{?\w+\}?", str([value for value, _ in self._settings.values()]))))
        to_do = self.to_do + [f"Replace {name}, which the script does not set." for name in unset]
        lines = [
            f"# Converted from {self.peer}. `headway check` tries it.",
            *(comment(f"TO DO: {x}") for x in to_do),
            "",
        ]
        for name, (value, sources) in sorted(self._settings.items(), key=lambda entry: entry[0].rpartition(".")[0]):
            lines.append(
                f"{name} = {_toml(storable(value, name))}" + ("  " + comment(f"from {sources}")) * bool(sources)
            )
        rest = [name for name in self._given if name not in self._used]
        lists = {
            "Carried over": [name for name in self._given if name in self._used and name not in self.unsupported],
            "Not needed here": [shown(name) for name in rest if re.search(_NOT_NEEDED, name)],
            "Unsupported": [shown(name) for name in rest if not re.search(_NOT_NEEDED, name)]
            + [f"{shown(name)} ({why})" for name, why in self.unsupported.items()],
        }
        for heading, entries in lists.items():
            lines += ["", f"# {heading}:", *(comment(f"- {entry}") for entry in entries)] if entries else []
        return "\n".join(lines) + "\n"


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        pairs = (f"{key if key.isidentifier() else _toml(key)} = {_toml(x)}" for key, x in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return printable(tomli_w.dumps({"x": value})[4:].strip())
