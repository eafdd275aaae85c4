import textwrap

import pytest

from kit.scoring import Server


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
    made = Server()
    yield made
    made.stop()
