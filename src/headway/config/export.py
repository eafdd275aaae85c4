"""What `export` is asked beyond writing the weights, and what its hub worker is asked."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, slots=True, kw_only=True)
class Push:
    """Where on the Hugging Face hub an export is to go."""

    repository: str  # owner/name
    public: bool


@dataclass(frozen=True, slots=True, kw_only=True)
class ExportDetails:
    """What the controller needs beside the command's settings."""

    run: Path
    push: Push | None
    only_reserve: bool = False  # export nothing, and only make sure that the push will be allowed


@dataclass(frozen=True, slots=True)
class Reserve:
    """Create the repository unless it exists, and check that it can be written. The answer is whether it is private."""

    push: Push


@dataclass(frozen=True, slots=True)
class Upload:
    """Commit the folder's files to the repository. The answer is its URL."""

    push: Push
    folder: Path
    message: str


@dataclass(frozen=True, slots=True)
class HubFailure:
    """The answer to a request that failed."""

    message: str
    lasting: bool  # whether another try would fail too
