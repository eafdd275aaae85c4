"""The real command in its own processes, and ways to watch it."""

import contextlib
import json
import os
import pkgutil
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

import psutil
import pytest
import safetensors.numpy
import tomli_w

import headway
from headway.store import lock
from kit.hooks import preloaded

PATIENCE = 240
KILL, STOP = "os.kill(os.getpid(), signal.SIGKILL)", "os.kill(os.getpid(), signal.SIGSTOP)"
REWARDS = '''
def low(completion_ids, **_):
    """The share of a reply's tokens that lie in the first quarter of the vocabulary."""
    return [sum(3 <= n < 68 for n in ids) / len(ids) for ids in completion_ids]
'''


STOPPABLE = """
def stop_if_due(step):
    if os.path.exists("stop") and step >= int(open("stop").read()):
        os.kill(os.getppid(), signal.SIGINT)
        time.sleep(60)

def low(completion_ids, trainer_state):
    stop_if_due(trainer_state.global_step)
    return plain(completion_ids)
"""


def sample_of(cases, *quick):
    """Parameters of which `make test` runs only the quick ones, and the longer targets all."""
    assert set(quick) <= set(cases)
    return [
        pytest.param(
            *case if isinstance(case, tuple) else [case], marks=pytest.mark.quick if case in quick else pytest.mark.slow
        )
        for case in cases
    ]


def until(ready, what, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not (result := ready()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def await_listener(port):
    def listening():
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    until(listening, f"a server on port {port}")


def weights(folder):
    """Return the bytes of every tensor in the newest checkpoint, the optimizer's included."""
    newest = max(Path(folder).glob("checkpoints/step-*"), key=lambda path: int(path.name[5:]))
    files = map(safetensors.numpy.load_file, newest.glob("*.safetensors"))
    return {name: array.tobytes() for file in files for name, array in file.items()}


def adapter(folder):
    """Return the bytes of every tensor in an exported adapter."""
    tensors = safetensors.numpy.load_file(Path(folder) / "adapter_model.safetensors")
    return {name: array.tobytes() for name, array in tensors.items()}


def history(folder):
    """Return the metrics that do not depend on the clock."""
    lines = headway.open_run(folder).metrics()
    return [{name: value for name, value in line.items() if not name.endswith("seconds")} for line in lines]


class Project:
    """A folder with data, a reward and a settings file."""

    launches = bool(os.environ.get("REAL_LAUNCHES"))  # whether even `here` starts the real command, from scratch
    preloaded = None  # the folder of the servers from which its learners and controllers are forked, if they may be

    def __init__(self, folder, model):
        self.folder, self.out, self.commands = folder, folder / "run", []
        folder.mkdir(exist_ok=True)
        self.write_rows("data.jsonl", [{"prompt": f"Row {n} says", "n": n} for n in range(10)])
        (folder / "rewards.py").write_text(REWARDS)
        self.settings = {
            "model": model,
            "data": "data.jsonl",
            "rewards": ["rewards.py:low"],
            "out": "run",
            "steps": 6,
            "prompts_per_step": 2,
            "group_size": 4,
            "dtype": "float32",
            "device": "cpu",
            "sampling": {"max_new_tokens": 8},
            "optimizer": {"lr": 1e-2},
            "checkpoint": {"every": 2},
        }

    def write_rows(self, name, rows):
        (self.folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))

    def reward(self, source):
        """Replace the reward `low`. The old one stays at hand as `plain`, and `struck()` notes a fault's time."""
        prelude = "import os, re, signal, subprocess, sys, time\n" + REWARDS.replace("def low", "def plain")
        struck = "def struck():\n    open(os.environ['FAULT_LOG'], 'a').write(f'#reward {time.time()}\\n')\n"
        (self.folder / "rewards.py").write_text(f"{prelude}\n{struck}\n{source}")

    def start(self, *words, faults=(), prefix=(), env=None, stdout=subprocess.PIPE, **settings):
        """Start `headway train` with these changes to the settings, or the command in `words`."""
        self._save(settings)
        command = [*prefix, sys.executable, "-m", "headway", *map(str, words or ("train", "run.toml"))]
        if self.preloaded and not prefix:
            env = {preloaded.FOLDER: self.preloaded} | (env or {})
        self.commands.append(Command(command, self, faults, env or {}, stdout))
        return self.commands[-1]

    def run(self, *words, code=0, **options):
        return self.start(*words, **options).finish(code)

    def here(self, *words, code=0, **settings):
        """Like `run`, but inside the test's own process, which spares the imports. Return what it printed."""
        if self.launches:
            command = self.start(*words, **settings).finish(code)
            self.exit_code = command.process.returncode
            return command.output
        from kit import inline

        self._save(settings)
        with contextlib.chdir(self.folder):
            self.exit_code, output = inline.command(*words or ("train", "run.toml"))
        assert code in (self.exit_code, None), output
        return output

    def stop_after(self, step, **settings):
        """Train, with a Ctrl-C once this step is done. The reward must be `STOPPABLE`, or call its `stop_if_due`."""
        (self.folder / "stop").write_text(str(step))
        self.here(code=130, **settings)
        (self.folder / "stop").unlink()

    def _save(self, settings):
        self.settings |= settings
        given = {name: value for name, value in self.settings.items() if value is not None}
        (self.folder / "run.toml").write_text(tomli_w.dumps(given))

    def incident(self, pattern):
        (path,) = self.out.glob(f"incidents/{pattern}.md")
        return path.read_text()

    @property
    def incidents(self):
        return sorted(path.stem for path in self.out.glob("incidents/*.md") if not path.stem.startswith("warning"))

    @property
    def metrics(self):
        return headway.open_run(self.out).metrics()

    def clean_up(self):
        for command in self.commands:
            for process in command.left():
                with contextlib.suppress(psutil.Error):
                    process.kill()
        for command in self.commands:
            command.assert_faults_fired()


class Command:
    def __init__(self, command, project, faults, environment, stdout):
        self._project, self._mark, self._log = project, uuid.uuid4().hex, project.folder / "faults.log"
        self._faults, self._firings_before = list(faults), len(self._firings())
        for fault in faults:
            assert callable(pkgutil.resolve_name(fault["at"]))
        paths = [str(Path(__file__).parent / "hooks"), os.environ.get("PYTHONPATH")]
        environment = environment | {
            "TEST_MARK": self._mark,
            "FAULTS": json.dumps(list(faults)),
            "FAULT_LOG": str(self._log),
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        }
        self.started_at = time.time()
        self.process = subprocess.Popen(
            command,
            cwd=project.folder,
            env=os.environ | environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        self.lines, self.ended_at = [], None  # each line with the time at which it came
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self.process.stdout or ():
            self.lines.append((time.time(), line.decode(errors="replace")))
        self.process.wait()
        self.ended_at = time.time()

    @property
    def output(self):
        return "".join(line for _, line in self.lines)

    @property
    def struck_at(self):
        """When the first injected fault fired."""
        return float(self._log.read_text().split()[1])

    def _firings(self):
        return [line.split()[0] for line in self._log.read_text().splitlines()] if self._log.exists() else []

    def fired(self):
        """Return the faults that have fired in this command, each as "#" and its number."""
        return self._firings()[self._firings_before :]

    def assert_faults_fired(self):
        """A fault that never fired tests nothing. One marked `never` guards a place that must not be reached."""
        fired, faults, self._faults = self.fired(), self._faults, []
        for number, fault in enumerate(faults):
            assert (f"#{number}" in fired) != fault.get("never", False), f"{fault} in:\n{self.output}"

    def when(self, pattern, after=0.0):
        return next((at for at, line in self.lines if at >= after and re.search(pattern, line)), None)

    def expect(self, pattern, after=0.0):
        until(lambda: self.when(pattern, after) or self.ended_at, pattern, PATIENCE)
        assert self.when(pattern, after), f"{pattern} is not in:\n{self.output}"
        return self.when(pattern, after)

    def processes(self):
        with contextlib.suppress(headway.InputError):
            return headway.open_run(self._project.out).status()["processes"]
        return []

    def pid(self, role):
        return until(lambda: [p["pid"] for p in self.processes() if p["role"] == role], f"a {role}")[0]

    def left(self):
        """Return the live processes that came from this command, wherever they have gone."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("TEST_MARK") == self._mark:
                    found.append(process)
        return found

    def finish(self, code=0):
        self._reader.join(PATIENCE)
        code = self.process.returncode if code is None else code
        assert self.process.returncode == code, self.output
        assert "Traceback" not in self.output or code == 3, self.output
        if code < 0:  # killed: the keeper clears up behind it
            until(lambda: not self.left(), "the run's processes to go", 30)
            # A process that is exiting loses its environment, by which it is found, before it closes its files.
            until(lambda: not lock.is_held(self._project.out), "the lock to be freed", 30)
        assert not self.left()
        self.assert_faults_fired()
        return self
