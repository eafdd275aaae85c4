"""A tracker's process: read finished steps from the run folder, and hand them to the client."""

from __future__ import annotations

import contextlib
import secrets
import socket
from pathlib import Path
from typing import Any

from headway.config.trackers import CatchUp
from headway.errors import InputError
from headway.events import Metrics
from headway.runtime.process import worker
from headway.store import files, metrics
from headway.store.run import Run
from headway.trackers.clients import OPENERS, Client, Opening
from headway.types import as_messages
from headway.utils.progress import phase
from headway.utils.text import safe, shorten

_LONGEST_TEXT = 4000


def main(connection: socket.socket) -> None:
    worker.serve(connection, TrackerWorker().catch_up)


class TrackerWorker:
    """The mark on disk moves only once the client has closed, since until then it may hold steps in memory.

    After any other end those steps are sent again, and the tracker drops or replaces the ones that it has.
    """

    def __init__(self) -> None:
        self._client: Client | None = None
        self._mark: dict[str, Any] = {}  # the run's id at the tracker, and the last step sent
        self._file, self._offset = 0, 0  # the inode of metrics.jsonl, and how much of it has been read
        self._read: list[int] = []  # a hash of each line in that part

    def catch_up(self, request: CatchUp) -> None:
        tracker, run = request.tracker, Run(request.run)
        folder = run.path / "trackers" / tracker.name
        with phase(f"sending metrics to {tracker.name}"):
            if not self._mark:
                self._read_mark(folder, run.step)
            lines = self._new_lines(run.path)
            if self._client is None:
                name, first = tracker.run_name or run.path.name, self._mark["step"] + 1
                self._client = OPENERS[tracker.name](
                    Opening(tracker, folder, self._mark["id"], name, first, run.config)
                )
            for line in lines:
                if (step := line["step"]) > self._mark["step"]:
                    numbers = {name: x for name, x in line.items() if isinstance(x, int | float) and name != "step"}
                    due = tracker.samples_every and (step == 1 or step % tracker.samples_every == 0)
                    self._client.log(step, numbers, _samples(run, step) if due else [])
                    self._mark["step"] = step
            if request.finish:
                self._client.finish()
                files.replace_file(folder / "mark.json", files.json_bytes(self._mark))

    def _read_mark(self, folder: Path, last_step: int) -> None:
        self._mark = files.read_json(folder / "mark.json") or {}
        if not {"id", "step"} <= self._mark.keys():
            self._mark = {"id": secrets.token_hex(8), "step": -1}
            folder.parent.mkdir(exist_ok=True)
            folder.mkdir(exist_ok=True)
            files.replace_file(folder / "mark.json", files.json_bytes(self._mark))
        self._mark["step"] = min(self._mark["step"], last_step)

    def _new_lines(self, run: Path) -> list[Metrics]:
        """Return the lines not yet read. A rewind replaces the file: then go back to the last line that it kept."""
        file = (run / metrics.NAME).stat().st_ino
        if file == self._file:
            lines, self._offset = metrics.read_from(run, self._offset)
            self._read += [hash(repr(line)) for line in lines]
            return lines
        lines, self._offset = metrics.read_from(run, 0)
        before, self._read, self._file = self._read, [hash(repr(line)) for line in lines], file
        kept = [line["step"] for line, was in zip(lines, before, strict=False) if hash(repr(line)) == was]
        if self._client and len(kept) < len(before):
            self._client.finish()
            self._client, self._mark["step"] = None, min(self._mark["step"], max(kept, default=-1))
        return lines


def _samples(run: Run, step: int) -> list[tuple[str, str, float | None]]:
    """Return the prompt, reply and reward of each episode in the step's first group, if the journal still has it."""
    with contextlib.suppress(InputError):
        return [
            (_text(as_messages(episode.prompt)), _text(episode.messages), episode.reward)
            for episode in run.episodes(step)
            if episode.group == 0
        ]
    return []


def _text(messages: list[dict[str, Any]]) -> str:
    said = [" ".join(str(m[key]) for key in ("content", "tool_calls") if m.get(key)) for m in messages]
    lines = said if len(said) == 1 else [f"{m.get('role')}: {text}" for m, text in zip(messages, said, strict=True)]
    return safe(shorten("\n".join(lines), _LONGEST_TEXT))
