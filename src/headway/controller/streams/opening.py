"""Start the streams that a command's settings name, and say what a resume can expect of them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from headway.config.command import Command
from headway.config.streams import Stream, streams_in
from headway.controller.reading import row_options
from headway.controller.streams.client import StreamClient, StreamFailedError
from headway.controller.streams.loader import StreamLoader
from headway.controller.streams.position import FIRST_ROWS, StreamPosition, hashes_of
from headway.data.renderer import Renderer
from headway.data.rows import Rows
from headway.data.stream_reader import StreamRow
from headway.data.stream_rows import digest_of
from headway.errors import InputError
from headway.runtime.reporter import Reporter
from headway.runtime.supervision.caller_link import CallerLink

_MOST_HELD_OUT = 10_000  # rows that are read of a stream with no eval.limit
_TRIAL_ROWS = 8  # read once more in another process, to see whether a stream repeats itself


class Streams:
    """A command's streams. A held-out one is read once and closed. The one to train on stays open."""

    def __init__(self, command: Command, caller: CallerLink, reporter: Reporter) -> None:
        self._command = command
        self._config = command.config
        self._caller = caller
        self._reporter = reporter
        self._trains = command.name in ("train", "check")
        self._clients: list[StreamClient] = []
        self._held_out: dict[Stream, list[StreamRow]] = {}
        self._first_rows: list[StreamRow] = []  # of `data`
        self._position: StreamPosition | None = None
        self.unlike_the_parents = False  # in a new fork: whether `data` has the parent's name, and other rows

    async def open(self, earlier: Mapping[str, Any] | None, parent: Path | None) -> None:
        """Read each stream's first rows. `earlier` is as for `inputs.gather`. Raises InputError or GaveUpError."""
        data = self._config.data
        if isinstance(data, Stream):
            self._check_settings(data)
        new_run = self._trains and bool(parent or not earlier)
        for stream in streams_in(self._config.eval):
            if stream not in self._held_out:
                self._held_out[stream] = await self._read_held_out(stream, new_run=new_run)
        if not isinstance(data, Stream):
            return
        if not self._trains and data in self._held_out:
            self._first_rows = self._held_out[data]
            return
        client = self._client(data)
        self._first_rows, repeats = await self._read(client, FIRST_ROWS, twice=new_run)
        if not self._trains:
            await client.close()
            return
        self._position = StreamPosition(
            client, self._first_rows, self._config, row_options(self._command, "data"), self._reporter
        )
        if earlier and not parent:
            await self._position.recall(self._config.out)
            return
        self._say_how_it_resumes(client, repeats=repeats)
        if earlier and parent and earlier["identity"]["data"] == digest_of(data):
            self.unlike_the_parents = not await self._position.continues(parent)

    def first_rows(self, stream: Stream, setting: str) -> Sequence[StreamRow]:
        """Return what has been read of the stream that this setting names."""
        return self._first_rows if setting == "data" else self._held_out[stream]

    def loader(self, first_rows: Rows, renderer: Renderer) -> StreamLoader | None:
        """Return the loader for training on a stream, or None if this command does not."""
        if self._position is None:
            return None
        options = row_options(self._command, "data")
        return StreamLoader(first_rows, renderer, self._config.data, self._position, options, self._reporter)

    async def close(self) -> None:
        for client in self._clients:
            await client.close()

    def _client(self, stream: Stream) -> StreamClient:
        if stream.key is not None and not stream.served:
            raise InputError(
                f"This command cannot read {stream.name}, which cannot leave your process. "
                "Give the function that makes it, or a list of its rows."
            )
        self._clients.append(StreamClient(stream, self._command, self._caller, self._reporter))
        return self._clients[-1]

    def _check_settings(self, data: Stream) -> None:
        config = self._config
        if config.eval and config.eval.share:
            raise InputError(
                f"eval.share needs all the rows at once, and data is {data.name}. Give eval.data instead: "
                "a file, or another stream with eval.limit."
            )
        if self._trains and not config.steps:
            fix = "Replace epochs with steps." if config.epochs else "Set steps."
            raise InputError(f"data is {data.name}, which has no length to count epochs by. {fix}")
        if self._trains and config.shuffle and "shuffle" in config.model_fields_set:
            text = "shuffle has no effect, because a stream is taken in its own order. Shuffle inside it."
            self._reporter.warn_once("shuffle", text)

    async def _read_held_out(self, stream: Stream, *, new_run: bool) -> list[StreamRow]:
        limit = self._config.eval.limit if self._config.eval else None
        client = self._client(stream)
        rows, repeats = await self._read(client, limit or _MOST_HELD_OUT + 1, twice=new_run)
        await client.close()
        if not limit and len(rows) > _MOST_HELD_OUT:
            raise InputError(
                f"Held-out prompts come from {stream.name}, which has not ended after {_MOST_HELD_OUT:,} rows. "
                "Say with eval.limit how many of its first rows to use."
            )
        if not repeats:
            raise InputError(
                f"Held-out prompts come from {stream.name}, which gives other rows each time it is started, so a "
                "resumed run could not score the same ones. Seed what is random in it, or save its rows to a file."
            )
        return rows

    async def _read(self, client: StreamClient, count: int, *, twice: bool) -> tuple[list[StreamRow], bool]:
        """Return a stream's first rows, and False if it was started twice and began differently."""
        try:
            trial = await client.first_rows(min(count, _TRIAL_ROWS)) if twice and client.restartable else []
            rows = await client.first_rows(count)
        except StreamFailedError as error:
            if error.failure.kind == "raised":
                raise error.as_input_error() from None
            raise await self._reporter.giving_up(error.incident("gave-up-stream", "Gave up.")) from None
        if trial and not rows:
            raise InputError(
                f"When it was started a second time, {client.stream.name} gave no rows. A stream that can be read only "
                "once must be given from Python, as a generator object."
            )
        return rows, hashes_of(trial) == hashes_of(rows[: len(trial)])

    def _say_how_it_resumes(self, client: StreamClient, *, repeats: bool) -> None:
        name = client.stream.name
        if not client.restartable:
            self._reporter.warn_once(
                "stream",
                f"headway cannot rewind {name}, which lives in your process. A later call resumes at the same row only "
                "if it is given a new stream with the same rows. Otherwise it goes on with whatever comes next.",
            )
        elif not repeats:
            self._reporter.warn_once(
                "stream",
                f"Started twice, {name} gave other rows, so a resumed run will not be the same as an unbroken one. "
                f"Seed what is random in it to change that. Up to {_TRIAL_ROWS} rows of the first start are not used.",
            )
        else:
            self._reporter.notice(f"Started twice, {name} began alike, so a resume will skip ahead to the same row.")
