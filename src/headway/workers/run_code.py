"""The user's code as a run began with it: the source files that its processes import, and a hash of it all."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence

from headway.config.tables import Reward
from headway.runtime.reporter import Reporter
from headway.runtime.waiting import offload
from headway.utils import fingerprints, user_files
from headway.workers.calls import Signature


class RunCode:
    """Holds the user's pinned source files, fingerprints the code, and warns if a file is edited during the run."""

    def __init__(self, reporter: Reporter, seconds: float) -> None:
        """seconds: the deadline for reading the files."""
        self._reporter = reporter
        self._seconds = seconds
        self.began = time.time()
        self.files: dict[str, bytes] = {}  # the pools add to these
        self.fingerprint = ""
        self._format_1_fingerprint: str | None = None
        self._edited: set[str] = set()

    async def identify(
        self, rewards: Sequence[Reward], scoring: Mapping[str, Signature], episodes: Mapping[str, Signature]
    ) -> None:
        """Work out the fingerprints, from the functions that score and those that play episodes."""
        sources = list(self.files.values())
        files = await offload(
            lambda: sorted(set(map(fingerprints.of_source, sources))), what="a hash of your code", seconds=self._seconds
        )
        functions = {name: signature.fingerprint for name, signature in {**scoring, **episodes}.items()}
        options = [(reward.args, reward.columns, reward.raw) for reward in rewards]
        self.fingerprint = fingerprints.Fingerprint([functions, files, options]).digest
        if not any(reward.columns or reward.raw for reward in rewards):
            self._format_1_fingerprint = _as_in_format_1(rewards, scoring, episodes)

    def matches(self, fingerprint: str) -> bool:
        """Return whether a stored fingerprint, of this format or an earlier one, is that of this code."""
        return fingerprint in (self.fingerprint, self._format_1_fingerprint)

    async def warn_of_edits(self) -> None:
        """Say once for each file that an edit to it has no effect on this run."""
        files = {path: source for path, source in self.files.items() if path not in self._edited}
        if files:
            for path in await offload(lambda: user_files.edited(files), what="your code", seconds=self._seconds):
                self._edited.add(path)
                self._reporter.warn_once(
                    f"edited {path}",
                    f"{path} has changed on disk. The run keeps the code that it began with. "
                    "To use the new code, stop the run and start it again.",
                )


def _as_in_format_1(
    rewards: Sequence[Reward], scoring: Mapping[str, Signature], episodes: Mapping[str, Signature]
) -> str:
    """Return the fingerprint that a run folder of format 1 holds for this code."""
    signatures = dict(scoring)
    if scoring:
        signatures |= {name: found for name, found in episodes.items() if name.startswith("environment")}
    parts = [signatures[name].format_1_fingerprint for name in sorted(signatures)]
    parts += [repr(reward.args) for reward in rewards]
    parts += [signature.format_1_fingerprint for signature in episodes.values()]
    return fingerprints.digest(repr(parts).encode())
