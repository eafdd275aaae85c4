"""Read a command's rows: those to train on, and those held out."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from headway.config.command import Command
from headway.config.streams import Stream
from headway.controller import data_edits, held_out
from headway.controller.data_edits import DataRecord
from headway.data import row_store
from headway.data.pictures import Urls
from headway.data.rows import Rows
from headway.data.stream_reader import StreamRow
from headway.data.stream_rows import StreamRows, is_stream_digest
from headway.data.supervised_rows import Completions


def row_options(command: Command, setting: str) -> dict[str, Any]:
    """Return the arguments of `Rows` that say how a row is checked and shaped, from a file or from a stream alike."""
    config = command.config
    needed = not config.rewarded or (setting == "data" and command.name in ("train", "check"))
    return {
        "completions": Completions(config.completion_column, needed) if config.algorithm.supervised else None,
        "setting": setting,
        "prompt_column": config.prompt_column,
        "dialect": config.data_dialect,
        "encoding": config.data_encoding,
        "urls": Urls(config.images.urls, config.deadlines.stall),
    }


def read_data(
    command: Command,
    earlier: Mapping[str, Any] | None,
    warn: Callable[[str], None],
    first_rows: Callable[[Stream, str], Sequence[StreamRow]],
    *,
    forked: bool = False,
) -> tuple[Rows, dict[str, Rows], DataRecord]:
    """Return the rows to train on, the held-out sets, and what run.json is to say of them. Raises InputError.

    first_rows(stream, setting) gives what has been read of a stream, which stands for it here.
    """
    config = command.config
    training = command.name == "train"
    cache = config.out / "cache" if training else None
    before = DataRecord.of(earlier) if earlier else None

    def read(data: Any, setting: str) -> Rows:
        if isinstance(data, Stream):
            found: Rows = StreamRows(data, first_rows(data, setting), row_options(command, setting))
        else:
            found = Rows(data, cache=cache, **row_options(command, setting))
        for warning in found.store.summary.warnings:
            warn(warning)
        return found

    whole = read(config.data, "data")
    if isinstance(whole, StreamRows):
        whole.stand_for_the_stream()
    if forked and before and before.digest != whole.digest:
        earlier = before = None  # with other data, neither the parent's order nor its held-out share holds
    rows, sets, rule = held_out.read(config.eval, whole, read, earlier)
    read_now = [rows, *sets.values()]
    if config.data_encoding and not any(each.has_text_files for each in read_now):
        warn("data_encoding has no effect, since none of the data is in a text file.")

    length = None if isinstance(rows, StreamRows) else len(rows)
    data = DataRecord(digest=whole.digest, rows=length, layout=before.layout if before else None, held_out=rule)
    if training and before and before.digest != data.digest:
        if not (is_stream_digest(before.digest) or is_stream_digest(data.digest)):
            data = data_edits.accept_edit(before, data, rows, config.out)
        if not data.edited_from:  # the resume will be refused, and is to leave the run as it was
            whole.store.remove()
            return rows, sets, data
    if cache:
        row_store.remove_others(cache, [each.store for each in read_now])
    return rows, sets, data
