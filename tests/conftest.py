import functools
import gc
import os
import shutil
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OMP_NUM_THREADS", "1")  # tiny models gain nothing from threads, and tests run side by side
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
_PRELOADED = "SHARED_PRELOADED_FOLDER"
pytest.register_assert_rewrite("kit")
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--drill-table", action="store_true", help="hold the drills to their times, and print them")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "gpu":
            item.add_marker("gpu")
        if item.get_closest_marker("quick") and item.get_closest_marker("slow"):
            raise pytest.UsageError(f"{item.nodeid} is a quick case of a slow test, so `make test` would skip it.")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the libraries' imports make lives for ever. Scanning it would take half a second at every collection."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_configure(config):
    config.addinivalue_line("markers", "quick: one of the cases that `sample_of` picks for `make test`")
    config.addinivalue_line("markers", "from_scratch: none of its processes may be forked from a preloaded one")
    if not hasattr(config, "workerinput"):
        from kit.hooks.preloaded import Servers

        servers = Servers()
        config.add_cleanup(servers.close)
        os.environ[_PRELOADED] = str(servers.folder)


def pytest_terminal_summary(terminalreporter):
    """Print what tests have measured with `record_property`."""
    reports = [report for outcome in ("passed", "failed") for report in terminalreporter.getreports(outcome)]
    for name, value in sorted(figure for report in reports for figure in report.user_properties):
        terminalreporter.write_line(f"{name}: {value}")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """tiny("llama") is the folder of a tiny random model."""
    from headway.models.loading import stay_quiet
    from kit import models, vision

    @functools.cache
    def folder_of(kind="llama", **changes):
        write = vision.write if kind in vision.FAMILIES else models.write
        return write(tmp_path_factory.mktemp(kind), kind, **changes)

    stay_quiet()
    return folder_of


@pytest.fixture(autouse=True)
def _quick_launches(request, monkeypatch):
    from kit.runs import Project

    if not (Project.launches or request.node.get_closest_marker("from_scratch")):
        monkeypatch.setattr(Project, "preloaded", os.environ[_PRELOADED])


@pytest.fixture
def project(tmp_path, tiny):
    from kit.runs import Project

    made = Project(tmp_path, tiny())
    yield made
    made.clean_up()


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory, tiny):
    """The default project, run with no fault. Copy it before changing it."""
    from kit.runs import Project

    made = Project(tmp_path_factory.mktemp("unbroken"), tiny())
    made.preloaded = None if Project.launches else os.environ[_PRELOADED]
    made.run()
    return made


@pytest.fixture
def finished(unbroken, tmp_path):
    """A copy of that, in another place."""
    from kit.runs import Project

    shutil.copytree(unbroken.folder, tmp_path / "moved")
    made = Project(tmp_path / "moved", unbroken.settings["model"])
    yield made
    made.clean_up()


@pytest.fixture
def gsm8k():
    if not os.environ.get("GSM8K"):
        pytest.skip("set GSM8K to a folder with its train.jsonl and test.jsonl")
    return Path(os.environ["GSM8K"])


@pytest.fixture
def judge(monkeypatch):
    from kit.judge_server import Judge

    monkeypatch.setenv("PASS_PHRASE", "open-sesame")
    made = Judge()
    yield made
    made.stop()


@pytest.fixture
def calling(project):
    """calling(call, ...) gives the project a model that makes those calls, and room for three turns."""
    from kit import models

    def set_up(*calls):
        project.settings["model"] = models.write_caller(project.folder / "caller", *calls)
        project.settings |= {"sampling": {"max_new_tokens": 3}, "episodes": {"max_turns": 3}, "steps": 3}
        project.reward("def low(completions): return [str(messages).count('x') / 10 for messages in completions]")
        return project

    return set_up


@pytest.fixture
def write(tmp_path, monkeypatch):
    """write("pkg/r.py", source) makes a file in the test's folder, which is also the workers' working directory."""
    monkeypatch.chdir(tmp_path)

    def write(name, source=""):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))

    return write


@pytest.fixture
def server():
    from kit.scoring import Server

    made = Server()
    yield made
    made.stop()
