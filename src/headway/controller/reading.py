"""Read a command's rows: those to train on, and those held out."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from headway.config.command import Command
from headway.controller import data_edits, held_out
from headway.controller.data_edits import DataRecord
from headway.data import row_store
from headway.data.pictures import Urls
from headway.data.rows import Rows
from headway.data.supervised_rows import Completions

FROM_PARENT = "from_parent"  # marks the run.json of the run that a new fork starts from


def read_data(
    command: Command, earlier: Mapping[str, Any] | None, warn: Callable[[str], None]
) -> tuple[Rows, dict[str, Rows], DataRecord]:
    """Return the rows to train on, the held-out sets, and what run.json is to say of them. Raises InputError."""
    config = command.config
    training = command.name == "train"
    cache = config.out / "cache" if training else None
    before = DataRecord.of(earlier) if earlier else None

    def read(data: Any, setting: str) -> Rows:
        urls = Urls(config.images.urls, config.deadlines.stall)
        needed = not config.rewarded or (setting == "data" and command.name in ("train", "check"))
        found = Rows(
            data,
            config.prompt_column,
            setting,
            config.data_dialect,
            encoding=config.data_encoding,
            cache=cache,
            urls=urls,
            completions=Completions(config.completion_column, needed) if config.algorithm.supervised else None,
        )
        for warning in found.store.summary.warnings:
            warn(warning)
        return found

    whole = read(config.data, "data")
    if before and before.digest != whole.digest and earlier and earlier.get(FROM_PARENT):
        earlier = before = None  # a fork with other data keeps neither its parent's order nor its held-out share
    rows, sets, rule = held_out.read(config.eval, whole, read, earlier)
    read_now = [rows, *sets.values()]
    if config.data_encoding and not any(each.has_text_files for each in read_now):
        warn("data_encoding has no effect, since none of the data is in a text file.")

    data = DataRecord(digest=whole.digest, rows=len(rows), layout=before.layout if before else None, held_out=rule)
    if training and before and before.digest != data.digest:
        data = data_edits.accept_edit(before, data, rows, config.out)
        if not data.edited_from:  # the resume will be refused, and is to leave the run as it was
            whole.store.remove()
            return rows, sets, data
    if cache:
        row_store.remove_others(cache, [each.store for each in read_now])
    return rows, sets, data
