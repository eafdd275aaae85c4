import subprocess
import sys
import textwrap

import pytest

from kit import inline


@pytest.fixture
def here(project, monkeypatch):
    """The project's run.toml is in the working directory, and `headway.train` runs in the test's own process."""
    project._save({})
    monkeypatch.chdir(project.folder)
    with inline.running():
        yield project


@pytest.fixture
def script(project):
    """script(source, faults=...) starts a Python script that has imported headway, with the real process tree."""
    from kit.hooks import preloaded
    from kit.runs import Command

    def start(source, faults=(), **settings):
        project._save(settings)
        (project.folder / "job.py").write_text("import os, signal, time\nimport headway\n" + textwrap.dedent(source))
        environment = {"PYTHONUNBUFFERED": "1"} | ({preloaded.FOLDER: project.preloaded} if project.preloaded else {})
        project.commands.append(Command([sys.executable, "job.py"], project, faults, environment, subprocess.PIPE))
        return project.commands[-1]

    return start
