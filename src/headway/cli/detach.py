"""`train --detach`: the same command in a session of its own, followed here until training has begun."""

from __future__ import annotations

import io
import subprocess
import sys
from collections.abc import Sequence

from headway.config.config import Config
from headway.errors import InputError
from headway.runtime.waiting import block
from headway.store import files, lock
from headway.store.folder import RunFolder


def start(words: Sequence[str], config: Config) -> int:
    """Start the run in the background. Return 0 once it is training, or its own exit code if it ended first."""
    folder = config.out
    RunFolder(folder).claim()
    if lock.is_held(folder):
        holder = files.read_json(folder / "lock") or {}
        raise InputError(f"{folder} is in use by pid {holder.get('pid')}. Stop that run, or choose another `out`.")
    path = folder / "logs" / "train.log"
    (folder / "lock").touch()
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as log, path.open(errors="replace") as reader:
        reader.seek(0, io.SEEK_END)
        command = [sys.executable, "-P", "-m", "headway", *words]
        process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)

        def training_or_ended() -> bool:
            ended = process.poll() is not None
            print(reader.read(), end="", flush=True)
            if ended:
                return True
            holder = files.read_json(folder / "lock") or {}
            if holder.get("pid") != process.pid:
                return False
            status = files.read_json(folder / "status.json") or {}
            return status.get("state") == "running"

        # The run times its own start-up, and ends if that goes nowhere.
        block(training_or_ended, what="the first step", whom=f"pid {process.pid}", seconds=2 * config.deadlines.ceiling)
    if process.returncode is None:
        print(f"Training as pid {process.pid}, with its output in {path}. Follow it with `headway status {folder}`.")
    return process.returncode or 0
