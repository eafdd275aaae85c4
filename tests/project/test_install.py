"""`make test-install`: each way of installing headway, in a new environment outside the checkout."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[2]
SCRIPT = """
import sys, headway
assert headway.__file__.startswith(sys.prefix)
run = headway.train(model=sys.argv[1], data=["a", "b"], steps=2, sampling={"max_new_tokens": 4},
                    rewards=[lambda completions: [len(text) for text in completions]])
assert run.step == 2 and run.metrics()[0]["grad_norm"] > 0 and (run.final / "adapter_config.json").exists()
"""


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_headway_trains(tmp_path, tiny, source):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=1200)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    if source == "wheel":
        run(sys.executable, "-m", "build", "--outdir", "dist", ROOT)
    run(sys.executable, "-m", "venv", "env")
    run("env/bin/pip", "install", "--no-compile", "torch==2.13.0")
    run(
        "env/bin/pip",
        "install",
        "--no-compile",
        *tmp_path.glob("dist/*.whl") if source == "wheel" else [f"git+file://{ROOT}"],
    )
    (tmp_path / "job.py").write_text(SCRIPT)
    assert "Finished 2 steps" in run("env/bin/python", "job.py", tiny())
    assert "finished at step 2" in run("env/bin/headway", "status", "runs/job")
