"""`make tutorial`: every command on the tutorial page, with the real model, and what the page claims of them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import headway

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```(sh|python)\n(.*?)```", (ROOT / "docs" / "tutorial.md").read_text(), re.S)


@pytest.mark.slow
def test_the_tutorial(tmp_path):
    folder = shutil.copytree(ROOT / "examples" / "sql", tmp_path / "sql", ignore=shutil.ignore_patterns("runs"))
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    del environment["OMP_NUM_THREADS"]  # the other tests want one
    printed = {}
    for language, code in BLOCKS:
        program = ["bash", "-ec"] if language == "sh" else [sys.executable, "-c"]
        done = subprocess.run(
            [*program, code], cwd=folder, env=environment, capture_output=True, text=True, timeout=3600
        )
        print(f"$ {code}{done.stdout}{done.stderr}", flush=True)
        assert done.returncode == 0
        printed[" ".join(code.split()[:3])] = done.stdout

    untrained = re.search(r"^\(all\).* to \S+(?: +(\S+)){4}", printed["headway eval run.toml"], re.M)
    assert float(untrained[1]) < 0.05  # pass@8
    assert "headway train --fork runs/first@" in printed["headway rescore runs/first"]
    gain = headway.evaluate(folder / "runs/fixed", against=folder / "runs/warm")["comparison"]["overall"]
    assert gain["difference_low"] > 0.15
    assert "SELECT" in printed["headway export runs/fixed"]
