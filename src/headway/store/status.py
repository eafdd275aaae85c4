"""status.json: written by the keeper, and read together with the lock so that it is never stale."""

from __future__ import annotations

import time
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from headway.errors import InputError
from headway.events import ProcessState
from headway.store import features, files, fork, incidents, lock, metrics
from headway.store.folder import RunFolder
from headway.store.plateau import Plateau
from headway.utils.text import printable, scrub

LIVE = ("starting", "running", "recovering")


def state_for(exit_code: int) -> str:
    """Return the state of a run that ended with this exit code."""
    if exit_code == 0:
        return "finished"
    if exit_code > 128:  # by a signal
        return "stopped"
    return "failed"


def write(run: Path, state: str, processes: Iterable[ProcessState] = (), message: str = "") -> None:
    status = {
        "state": state,
        "message": printable(scrub(message)),
        "processes": [asdict(process) for process in processes],
    }
    files.replace_file(run / "status.json", files.json_bytes(status), durable=False)


def read(run: Path) -> dict[str, Any]:
    """Return the status that `Run.status` describes. A run that claims to be live but holds no lock was killed."""
    held = lock.is_held(run)
    status = files.read_json(run / "status.json") or {}
    state = status.get("state", "starting")
    if state in LIVE and not held:
        state = "interrupted"
        status = {"message": "The run was killed. The same command resumes it."}
    elif state in LIVE and lock.is_suspended(run):
        status["message"] = "The job is suspended, as by Ctrl-Z. `fg` or `kill -CONT` on its pid continues it."
    processes = status.get("processes", [])
    for process in processes:
        process["seconds"] = round(max(0.0, time.time() - process.pop("since")), 1)
    return {
        "state": state,
        "step": metrics.last_step(run),
        "steps": (files.read_json(run / "run.json") or {}).get("steps"),
        "pid": (files.read_json(run / "lock") or {}).get("pid") if held else None,
        "message": status.get("message", ""),
        "processes": processes,
        "features": features.read(run).features,
        "early_stop": _early_stop(run),
        "fork": {"run": str(origin.run), "step": origin.step} if (origin := fork.origin_of(run)) else None,
        "incidents": [
            {"file": str(path), "count": incidents.times_seen(path.read_text(encoding="utf-8", errors="replace"))}
            for path in sorted(run.glob("incidents/*.md"))
        ],
    }


def _early_stop(run: Path) -> dict[str, Any] | None:
    """Return how near the run is to stopping early, or None if it has no `early_stop`."""
    try:
        settings = RunFolder(run).settings().get("early_stop")
    except InputError:  # the run is still starting
        return None
    if not settings:
        return None
    plateau = Plateau()
    plateau.note(metrics.read(run))
    return {"patience": settings["patience"], "without_best": plateau.evaluations, "best_step": plateau.best_step}
