"""MLflow's real client, on a database in the run folder or elsewhere, and on a server that fails."""

import base64
import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from headway.config.trackers import CatchUp, Tracker
from headway.store.metrics import MetricsLog
from headway.trackers.mlflow_client import legal_name
from headway.trackers.worker import TrackerWorker
from kit.runs import weights

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture(autouse=True)
def _no_server_of_the_users(monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)


def only_run(database, project="headway"):
    """Return the experiment's one run, and a function that gives a metric's steps and values."""
    from mlflow import MlflowClient

    client = MlflowClient(f"sqlite:///{database}")
    (run,) = client.search_runs([client.get_experiment_by_name(project).experiment_id])
    return run, lambda name: sorted((x.step, x.value) for x in client.get_metric_history(run.info.run_id, name))


def send(run, *, finish=True, **options):
    TrackerWorker().catch_up(CatchUp(Tracker(**{"name": "mlflow"} | options), run, finish=finish))


def test_mlflow_gets_every_step_once_across_a_kill_a_move_and_a_change_of_server(finished, monkeypatch):
    labels = {"project": "ours", "run_name": "first", "samples_every": 2}
    send(finished.out, finish=False, **labels)  # as if killed: nothing on disk says how far it got
    MetricsLog(finished.out).append({"step": 7, "reward": 0.5, "eval/hard/pass@8": 0.25})
    settings = finished.out / "config.toml"
    settings.write_text(settings.read_text().replace("steps = 6", "steps = 7"))
    expected = [(line["step"], line["reward"]) for line in finished.metrics]
    moved = finished.out.rename(finished.folder / "elsewhere")
    send(moved, **labels)

    run, history = only_run(moved / "trackers" / "mlflow" / "mlflow.db", "ours")
    assert history("reward") == expected
    assert history("eval/hard/pass_at_8") == [(7, 0.25)]
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert (run.data.params["optimizer.lr"], run.data.params["steps"]) == ("0.01", "6")
    assert {name: x for name, x in run.data.tags.items() if "resumed" in name} == {"resumed.steps": "7"}
    samples = sorted(moved.glob(f"trackers/mlflow/artifacts/{run.info.run_id}/artifacts/samples/*.md"))
    assert [int(path.stem[5:]) for path in samples] == [1, 2, 4, 6]
    assert run.info.artifact_uri.endswith(f"trackers/mlflow/artifacts/{run.info.run_id}/artifacts")
    assert "says" in samples[0].read_text()
    assert not finished.out.exists()

    monkeypatch.chdir(finished.folder)  # where a database that is named by its URI keeps its artifacts
    shutil.copy(moved / "trackers" / "mlflow" / "mlflow.db", "shared.db")  # which spares creating its tables
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{finished.folder}/shared.db")
    send(moved, project="theirs")
    assert only_run(finished.folder / "shared.db", "theirs")[1]("reward") == expected
    assert "says" in next(finished.folder.glob("mlruns/**/step-000001.md")).read_text()


@given(st.text(min_size=1), st.text(min_size=1))
@example("rewards/a+", "rewards/a*")
@example("logged/../x", "logged//x/")
@example("x" * 300, "x" * 301)
def test_every_name_becomes_one_that_mlflow_accepts_and_no_two_the_same(one, other):
    from mlflow.utils.validation import _validate_metric

    for name in (one, other):
        _validate_metric(legal_name(name), 1.0, 1, 1)
    assert (legal_name(one) == legal_name(other)) == (one == other)


@pytest.mark.slow
def test_a_resumed_run_goes_on_in_the_same_mlflow_run(project):
    project.run(trackers="mlflow", steps=2)
    project.run(steps=4)
    assert project.incidents == []
    _, history = only_run(project.out / "trackers" / "mlflow" / "mlflow.db")
    assert history("reward") == [(line["step"], line["reward"]) for line in project.metrics]


@pytest.mark.slow
def test_a_server_that_fails_costs_no_step_and_its_password_stays_secret(project, unbroken):
    seen = []

    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            seen.append(base64.b64decode(self.headers["Authorization"].split()[1]).decode())
            self.send_response(401)
            self.end_headers()
            self.wfile.write(f"wrong login {seen[-1]}".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        uri = f"http://ann:open%40sesame@127.0.0.1:{server.server_port}"
        output = project.run(trackers="mlflow", env={"MLFLOW_TRACKING_URI": uri}).output
        server.shutdown()
    assert set(seen) == {"ann:open@sesame"}
    assert weights(project.out) == weights(unbroken.out)
    assert "wrong login ann:[redacted]" in project.incident("tracker-mlflow")
    assert "sesame" not in output
    assert not [path for path in project.out.rglob("*") if path.is_file() and b"sesame" in path.read_bytes()]
