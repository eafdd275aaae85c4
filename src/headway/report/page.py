"""The report as one HTML file, which loads nothing and may run only its own scripts."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import html
import itertools
import json
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from string import Template

from headway.errors import InputError
from headway.report import digest, finding, replies
from headway.run import Run
from headway.store import files

_SCRIPTS = (
    "dom.js",
    "series.js",
    "pointer.js",
    "curves.js",
    "sets.js",
    "charts.js",
    "episodes.js",
    "groups.js",
    "finder.js",
    "incidents.js",
    "main.js",
)
_CHARACTERS = 16_000_000  # of completions and thumbnails, over all runs


def write(runs: Sequence[Run], path: Path) -> None:
    """Write a report of the runs to an HTML file. Raises InputError if it cannot be written."""
    overviews = digest.overviews(runs)
    thumbnails: digest.Json = {}
    for run, overview in zip(runs, overviews, strict=True):
        overview |= _embedded(run, overview, _CHARACTERS // len(runs), thumbnails)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        files.replace_file(path, render(overviews, live=False, thumbnails=thumbnails).encode(), durable=False)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another --out.") from None


def _embedded(run: Run, overview: digest.Json, characters: int, thumbnails: digest.Json) -> digest.Json:
    """Return what a file holds in place of a server: some of the run's groups, and what the whole journal has."""
    survey = finding.survey(run)
    groups = replies.for_file(run, overview, characters=characters, thumbnails=thumbnails, notable=survey.lists)
    rankings = {
        name: finding.described(run, list(itertools.takewhile(lambda hit: replies.holds(groups, hit), hits)))
        for name, hits in survey.rankings.items()
    }
    counts = {"episodes": survey.episodes, "failed": survey.failed, "damaged": survey.damaged}
    return {"groups": groups, "rankings": rankings, "journal": counts}


def is_report(path: Path) -> bool:
    """Return whether a file is one that `write` made, and so may be replaced."""
    with contextlib.suppress(OSError), path.open("rb") as file:
        return " · headway</title>".encode() in file.read(1 << 14)
    return False


def render(overviews: list[digest.Json], *, live: bool, thumbnails: digest.Json | None = None) -> str:
    """Return the page's HTML, with its scripts, style and data inlined. A `live` page may also poll its server."""
    assets = resources.files("headway.report") / "assets"
    plotly = (resources.files("plotly") / "package_data" / "plotly.min.js").read_text(encoding="utf-8")
    own_scripts = [(assets / name).read_text(encoding="utf-8") for name in _SCRIPTS]
    scripts = [plotly, "\n".join(['"use strict";', *own_scripts])]
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    allowed = " ".join(f"'sha256-{value}'" for value in hashes)
    policy = f"default-src 'none'; script-src {allowed}; style-src 'unsafe-inline'; img-src data: blob:"
    data = {"live": live, "runs": overviews, "pictures": thumbnails or {}}
    return Template((assets / "page.html").read_text(encoding="utf-8")).substitute(
        policy=f"{policy}; connect-src 'self'" if live else policy,
        title=html.escape(", ".join(overview["name"] for overview in overviews)),
        style=(assets / "page.css").read_text(encoding="utf-8"),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
        scripts="\n".join(f"<script>{script}</script>" for script in scripts),
    )
