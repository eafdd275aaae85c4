"""incidents/inputs/: what a reward was called with when it failed, for `headway rescore --incident` to call it again.

The step may never reach the journal, nor the settings config.toml, so each file stands alone. It is a journal's table,
with all else in its footer. The keeper imports this module, so Arrow is imported only when a file is needed.
"""

from __future__ import annotations

import base64
import itertools
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headway.errors import InputError, did_you_mean
from headway.events import Incident
from headway.store import files
from headway.store.journal import read_table
from headway.store.settings import storable
from headway.utils.text import summarize

if TYPE_CHECKING:
    from headway.types import Rollout

LARGEST_FILE = 8 << 20
LARGEST_FOLDER = 64 << 20
_FOOTER = b"call"


@dataclass(frozen=True, slots=True, kw_only=True)
class FailedCall:
    """One call of a reward, with all that it takes to make it again."""

    reward: str  # its name in the settings
    rollouts: Sequence[Rollout]
    state: Mapping[str, Any]  # the fields of its `trainer_state`
    settings: Mapping[str, Any]  # the run's
    search_path: Sequence[str]

    @property
    def held_out(self) -> bool:
        return bool(self.state["evaluating"])

    @property
    def step(self) -> int:
        return int(self.state["global_step"]) + (0 if self.held_out else 1)


@dataclass(frozen=True, slots=True, kw_only=True)
class RewardIncident(Incident):
    """The incident of a reward's failure. The first of each cause has its call kept."""

    call: FailedCall | None = field(default=None, repr=False)


def keep(run: Path, name: str, call: FailedCall) -> str:
    """Write the call if there is room for it, and return the command that makes it again."""
    command = ["headway", "rescore", str(run.absolute()), "--debug"]
    notes = []
    if problem := _write(_folder(run) / f"{name}.parquet", call):
        notes.append(f"# Its input was not kept: {problem}. This command finds it if its step is in the journal.")
        command += ["--steps", str(call.step), "--row", str(call.rollouts[0].task.row)]
        command += ["--held-out"] if call.held_out else []
    else:
        command += ["--incident", name]
    (reward,) = (reward for reward in call.settings["rewards"] if reward["name"] == call.reward)
    if str(reward["use"]).startswith("<"):
        notes.append("# The function was passed from Python. Say where it is, by adding --rewards FILE.py:NAME")
    return "\n".join([*notes, shlex.join(command)])


def read(run: Path, name: str) -> FailedCall:
    """Return a call that was kept. Raises InputError."""
    import pyarrow.parquet as pq

    from headway.picture import Picture
    from headway.store import journal_rows
    from headway.store.journal import DAMAGE
    from headway.types import Rollout

    paths = {path.stem: path for path in sorted(_folder(run).glob("*.parquet"))}
    if name not in paths:
        hint = did_you_mean(name, paths) or f" It has: {', '.join(paths) or 'none'}."
        raise InputError(f'{run} keeps no input of an incident "{name}".{hint}')
    try:
        table = read_table(paths[name])
        footer = json.loads(pq.read_metadata(paths[name]).metadata[_FOOTER])
        pictures = {key: Picture(key, base64.b64decode(text)) for key, text in footer.pop("pictures").items()}
        rollouts = []
        for row, number in zip(table.to_pylist(), footer.pop("groups"), strict=True):
            group = journal_rows.group_of(row, pictures.__getitem__)
            for completion, text in zip(group.completions, group.texts, strict=True):
                rollouts.append(Rollout(group=number, task=group.task, completion=completion, text=text))
        texts = zip(rollouts, footer.pop("texts"), strict=True)
        return FailedCall(rollouts=[replace(rollout, **own) for rollout, own in texts], **footer)
    except DAMAGE as error:
        raise InputError(f"{paths[name]} is damaged: {summarize(error)}") from None


def _folder(run: Path) -> Path:
    return run / "incidents" / "inputs"


def _write(path: Path, call: FailedCall) -> str | None:
    """Write the call, or return why not. The incident is to be recorded whatever happens here."""
    try:
        data = _encoded(call)
        if data is None or len(data) > LARGEST_FILE:
            return f"it is over {LARGEST_FILE >> 20} MB"
        if len(data) + sum(other.stat().st_size for other in path.parent.glob("*")) > LARGEST_FOLDER:
            return f"incidents/inputs would be over {LARGEST_FOLDER >> 20} MB"
        path.parent.mkdir(exist_ok=True)
        files.replace_file(path, data, durable=False)
    except (OSError, ValueError) as error:
        return summarize(error)
    return None


def _encoded(call: FailedCall) -> bytes | None:
    """Return the call as a Parquet file, or None if it is plainly too large."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    from headway.store import journal_rows
    from headway.types import Group, Score

    if sum(rollout.completion.logprobs.nbytes for rollout in call.rollouts) > LARGEST_FILE:
        return None
    by_group = [list(members) for _, members in itertools.groupby(call.rollouts, lambda rollout: rollout.group)]
    groups = [
        Group(
            task=members[0].task,
            completions=[rollout.completion for rollout in members],
            texts=[rollout.text for rollout in members],
            scores=[Score(total=None)] * len(members),
            version=members[0].version,
        )
        for members in by_group
    ]
    table, pictures = journal_rows.table_of(call.step, groups)
    if sum(len(picture.data) for picture in pictures) > LARGEST_FILE:
        return None
    footer = {
        "reward": call.reward,
        "state": call.state,
        "settings": storable(call.settings),
        "search_path": call.search_path,
        "groups": [members[0].group for members in by_group],
        "texts": [{"raw_text": rollout.raw_text, "tagged_text": rollout.tagged_text} for rollout in call.rollouts],
        "pictures": {picture.key: base64.b64encode(picture.data).decode() for picture in pictures},
    }
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, compression="zstd", write_page_checksum=True) as writer:
        writer.write_table(table)
        writer.add_key_value_metadata({_FOOTER: json.dumps(footer, default=str)})
    return bytes(sink.getvalue().to_pybytes())
