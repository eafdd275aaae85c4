"""Read the settings of another trainer (the peer) one by one, so that each is accounted for, and write ours."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from typing import Any

import tomli_w

from headway.config.trackers import CLIENTS
from headway.errors import InputError
from headway.store.settings import storable
from headway.utils.text import REDACTED, printable, shorten

# The peers' settings that headway has no use for. Any other that is not read is listed as unsupported.
_NOT_NEEDED = (
    r"vllm|rollout\.(name|mode|free_cache|enforce|enable_chunked|max_num|load_format|dtype)|gpu_memory|tensor_\w*parallel|"
    r"sleep_level|offload|deepspeed|fsdp|zero_stage|micro_batch|max_token_len|use_dynamic_bsz|remove_padding|chunk_size|"
    r"(val|eval)_batch_size|gradient_checkpointing|num_workers|num_proc|logg?(ing|er|_)|project|experiment_name|run_name|"
    r"hdfs|model_type|attn_impl|padding_side|ddp_|\.pipeline$|\.trainer$|do_sample|save_(steps|freq|strategy|best|only)|"
    r"checkpoint_interval|val_before_train|eval_strategy|do_eval|overwrite_output_dir|use_hf|(optimizer|method)\.name"
)


def as_flag(value: Any) -> bool:
    """Read a boolean. Raises ValueError."""
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise ValueError
    return str(value).lower() in ("true", "1")


def as_list(value: Any) -> list[Any]:
    """Read a list, which may be written as the text `[a, b]` or be a single value."""
    if isinstance(value, str) and value.startswith("["):
        return [part.strip(" '\"") for part in value.strip("[]").split(",")]
    return value if isinstance(value, list) else [value]


def as_data(names: list[Any]) -> Any:
    """Return the value of `data` for these files or data sets: one name, or a mix in which each has weight 1."""
    return dict.fromkeys(names, 1) if len(names) > 1 else "".join(names)


def divide_up(dividend: int, divisor: int) -> int:
    """Divide, rounding up."""
    return -(-dividend // divisor)


class Conversion:
    """One job's settings on their way from a peer's names to headway's.

    `get` reads one of the peer's settings and `put` writes one of ours. What was read since the last `put` is named
    in a comment beside the written setting, so the order of the calls shows in the result.
    """

    def __init__(self, peer: str, given: Mapping[str, Any], devices: int | None) -> None:
        self.peer = peer
        self._given = dict(given)
        self._devices = devices
        self._used: set[str] = set()
        self._sources: list[str] = []  # what has been read since the last setting was written
        self._settings: dict[str, tuple[Any, str]] = {}  # each value, and where it came from
        self.unsupported: dict[str, str] = {}  # the peer's setting, and why
        self.to_do: list[str] = []  # what the user must still do

    def get(self, names: str, kind: Callable[[Any], Any] = str, default: Any = None) -> Any:
        """Return the first of these space-separated settings that is given, or else the peer's default."""
        for name in names.split():
            self._used.add(name)
            value = self._given.get(name)
            if value is None or value in ("null", "None"):
                continue
            self._sources.append(name)
            try:
                return kind(value)
            except (ValueError, TypeError):
                hint = " Set that variable at the top of the text." if "$" in str(value) else ""
                raise InputError(f"{name} is {shorten(repr(value), 80)}, which cannot be read.{hint}") from None
        if default not in (None, []):
            self._sources.append(f"the default {names.split()[0]}")
        return default

    def devices(self) -> int:
        """Return how many devices the job trained on. Raises InputError if that is not known."""
        if not self._devices or self._devices < 1:
            raise InputError(
                f"{self.peer}'s batch sizes are for each device. Say how many it trained on, with --devices."
            )
        self._sources.append(f"{self._devices} devices")
        return self._devices

    def put(self, name: str, value: Any) -> None:
        """Write one of headway's settings, unless the value is None."""
        if value is not None:
            self._settings[name] = value, ", ".join(dict.fromkeys(self._sources))
        self._sources = []

    def carry(self, name: str, names: str, kind: Callable[[Any], Any] = str, default: Any = None) -> Any:
        """Write the peer's setting `names` as headway's `name`, and return its value."""
        self._sources = []
        value = self.get(names, kind, default)
        self.put(name, value)
        return value

    def choose(self, names: str, options: Mapping[str, Any], default: str) -> Any:
        """Return what a named choice means here. One that we lack is listed, and the default used."""
        choice = str(self.get(names, str, default)).lower()
        if choice not in options:
            given_name = next(name for name in names.split() if name in self._given)
            self.unsupported[given_name] = f"{default} is used instead"
        return options.get(choice, options[default])

    def trackers(self, names: str, project: str, run_name: str) -> None:
        """Write `trackers` from the peer's settings that name its loggers, its project and its run."""
        self._sources = []
        asked = [str(name).lower() for name in self.get(names, as_list, [])]
        if others := [name for name in asked if name not in (*CLIENTS, "console", "none")]:
            self.unsupported[names] = f"there is no tracker {', '.join(others)}"
        if known := [name for name in asked if name in CLIENTS]:
            details = {"project": self.get(project), "run_name": self.get(run_name)}
            details = {key: value for key, value in details.items() if value}
            self.put("trackers", [{"name": name} | details for name in known])

    def require(self, name: str, value: Any, placeholder: Any, what: str) -> None:
        """Write a setting that must be there. If it has no value, write the placeholder, and `what` as a to-do."""
        self.put(name, value or placeholder)
        if not value:
            self.to_do.append(f"{name}: {what}")

    def text(self) -> str:
        """Return the TOML file: what is left to do, the settings, and what became of each of the peer's."""
        lines = [f"# Converted from {self.peer}. `headway check` tries it."]
        lines += self._to_do_lines()
        lines.append("")
        lines += self._setting_lines()
        lines += self._account_lines()
        return "\n".join(lines) + "\n"

    def _to_do_lines(self) -> list[str]:
        values = [value for value, _ in self._settings.values()]
        unset_variables = sorted(set(re.findall(r"\$\{?\w+\}?", str(values))))
        tasks = self.to_do + [f"Replace {name}, which the script does not set." for name in unset_variables]
        return [_comment(f"TO DO: {task}") for task in tasks]

    def _setting_lines(self) -> list[str]:
        lines = []
        by_table = sorted(self._settings, key=lambda name: name.rpartition(".")[0])
        for name in by_table:
            value, sources = self._settings[name]
            line = f"{name} = {_toml(storable(value, name))}"
            if sources:
                line += "  " + _comment(f"from {sources}")
            lines.append(line)
        return lines

    def _account_lines(self) -> list[str]:
        """List each of the peer's settings as carried over, not needed or unsupported."""
        unread = [name for name in self._given if name not in self._used]
        carried = [name for name in self._given if name in self._used and name not in self.unsupported]
        not_needed = [self._shown(name) for name in unread if re.search(_NOT_NEEDED, name)]
        unsupported = [self._shown(name) for name in unread if not re.search(_NOT_NEEDED, name)]
        unsupported += [f"{self._shown(name)} ({why})" for name, why in self.unsupported.items()]

        lines = []
        sections = {"Carried over": carried, "Not needed here": not_needed, "Unsupported": unsupported}
        for heading, entries in sections.items():
            if entries:
                lines += ["", f"# {heading}:"]
                lines += [_comment(f"- {entry}") for entry in entries]
        return lines

    def _shown(self, name: str) -> str:
        # Nothing computes with a comment, so any key or token is hidden, however harmless it looks.
        value = REDACTED if name.lower().endswith(("key", "token")) else storable(self._given[name], name)
        return f"{name} = {shorten(str(value), 60)}"


def _comment(text: str) -> str:
    return f"# {printable(' '.join(text.split()))}"


def _toml(value: Any) -> str:
    """Return a value as inline TOML."""
    if isinstance(value, dict):
        pairs = (f"{key if key.isidentifier() else _toml(key)} = {_toml(x)}" for key, x in value.items())
        return f"{{ {', '.join(pairs)} }}"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return printable(tomli_w.dumps({"x": value}).removeprefix("x = ").strip())
