"""A tracker's process: read finished steps from the run folder, and hand them to the client."""

from __future__ import annotations

import contextlib
import secrets
import socket
from pathlib import Path
from typing import Any

from headway import content
from headway.config.trackers import CatchUp
from headway.events import Metrics
from headway.run import Run
from headway.runtime.process import worker
from headway.store import files, metrics
from headway.store.journal import DAMAGE, Journal
from headway.trackers.clients import OPENERS
from headway.trackers.interface import Client, Opening
from headway.utils.progress import phase
from headway.utils.text import safe, shorten

_LONGEST_TEXT = 4000


def main(connection: socket.socket) -> None:
    worker.serve(connection, TrackerWorker().catch_up)


class TrackerWorker:
    """Sends the steps in metrics.jsonl to one tracker, and records in mark.json how far it has got.

    The mark on disk moves only once the client has closed, since until then it may hold steps in memory. After any
    other end those steps are sent again, and the tracker drops or replaces the ones that it has.
    """

    def __init__(self) -> None:
        self._client: Client | None = None
        self._mark: dict[str, Any] = {}  # the run's id at the tracker, and the last step sent
        self._inode = 0  # of metrics.jsonl
        self._offset = 0  # how much of it has been read
        self._line_hashes: list[int] = []  # a hash of each line in that part

    def catch_up(self, request: CatchUp) -> None:
        """Send every finished step that has not been sent, and close the client if the request says so."""
        tracker = request.tracker
        run = Run(request.run)
        folder = run.path / "trackers" / tracker.name
        with phase(f"sending metrics to {tracker.name}"):
            if not self._mark:
                self._read_mark(folder, run.step)
            lines = self._new_lines(run.path)
            if self._client is None:
                opening = Opening(
                    tracker=tracker,
                    folder=folder,
                    id=self._mark["id"],
                    name=tracker.run_name or run.path.name,
                    first_step=self._mark["step"] + 1,
                    settings=run.config,
                )
                self._client = OPENERS[tracker.name](opening)
                if (last := self._client.last_step()) is not None:  # it may be another server than before
                    self._mark["step"] = min(self._mark["step"], last)
            for line in lines:
                step = line["step"]
                if step > self._mark["step"]:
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
        inode = (run / metrics.NAME).stat().st_ino
        if inode == self._inode:
            lines, self._offset = metrics.read_from(run, self._offset)
            self._line_hashes += [hash(repr(line)) for line in lines]
            return lines

        lines, self._offset = metrics.read_from(run, 0)
        old_hashes = self._line_hashes
        self._line_hashes = [hash(repr(line)) for line in lines]
        self._inode = inode
        kept = [line["step"] for line, old in zip(lines, old_hashes, strict=False) if hash(repr(line)) == old]
        if self._client and len(kept) < len(old_hashes):
            self._client.finish()
            self._client = None
            self._mark["step"] = min(self._mark["step"], max(kept, default=-1))
        return lines


def _samples(run: Run, step: int) -> list[tuple[str, str, float | None]]:
    """Return the prompt, completion and reward of each episode in the step's first group, if the journal has it."""
    with contextlib.suppress(*DAMAGE):
        # An excerpt is for showing, so it also hides the secrets that only the run knew.
        for number, group in Journal(run.path).excerpt(step).groups:
            if number == 0:
                prompt = _text(group.task.messages)
                episodes = zip(group.completions, group.texts, group.scores, strict=True)
                return [(prompt, _text(each.as_messages(text)), score.total) for each, text, score in episodes]
    return []


def _text(messages: list[dict[str, Any]]) -> str:
    """Return messages as one text of bounded length. If there are several, each starts with its role."""
    lines = []
    for message in content.as_text(messages, content.SHOWN):
        text = " ".join(str(message[key]) for key in ("content", "tool_calls") if message.get(key))
        lines.append(text if len(messages) == 1 else f"{message.get('role')}: {text}")
    return safe(shorten("\n".join(lines), _LONGEST_TEXT))
