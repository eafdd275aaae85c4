"""The trackers' real clients, offline."""

import json
import os
import shutil
import struct
import time

import pytest

from kit.runs import weights

SECRET = "a1b2c3d4" * 5


def records(path):
    """Yield the records of a log in LevelDB's format, which W&B and SwanLab both write after a 7-byte header."""
    data, at, pending = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        at += -at % 32768 if -at % 32768 < 7 else 0
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last piece
            yield pending
            pending = b""


def from_wandb(folder):
    from wandb.proto.wandb_internal_pb2 import Record

    found = [Record.FromString(raw) for path in sorted(folder.glob("wandb/offline-*/*.wandb")) for raw in records(path)]
    rows = [{x.key or ".".join(x.nested_key): json.loads(x.value_json) for x in r.history.item} for r in found]
    tables = "".join(path.read_text() for path in folder.rglob("samples*.table.json"))
    ids = [record.run.run_id for record in found if record.HasField("run")]
    return ids, [(row["_step"], row["reward"]) for row in rows if row], tables


def from_tensorboard(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), {"tensors": 0, "scalars": 0}).Reload()
    text = "".join(event.tensor_proto.string_val[0].decode() for event in events.Tensors("samples/text_summary"))
    return (
        [path.parent for path in folder.glob("events.*")],
        [(e.step, e.value) for e in events.Scalars("reward")],
        text,
    )


def from_swanlab(folder):
    from swanlab.proto.swanlab.record.v1.record_pb2 import Record

    found = [Record.FromString(raw) for path in sorted(folder.glob("*/*.swanlab")) for raw in records(path)]
    rewards = [(r.scalar.step, r.scalar.value.number) for r in found if r.scalar.key == "reward"]
    text = "".join(path.read_text() for path in folder.glob("*/media/text/*"))
    return [record.start.id for record in found if record.HasField("start")], rewards, text


def test_each_tracker_gets_every_step_once_and_samples_in_one_run_across_a_resume(project):
    readers = {"wandb": from_wandb, "tensorboard": from_tensorboard, "swanlab": from_swanlab}
    labels = {"project": "our-project", "entity": "our-team", "run_name": "our-run"}
    trackers = [{"name": name, "offline": True, "samples_every": 2} | labels for name in readers]
    env = {"WANDB_API_KEY": SECRET, "SWANLAB_API_KEY": SECRET, "HOME": str(project.folder)}
    project.run(trackers=trackers, steps=2, env=env)
    project.run(steps=4, env=env)
    assert project.incidents == []
    for name, read in readers.items():
        ids, rewards, text = read(project.out / "trackers" / name)
        assert len(ids) >= 2 and len(set(ids)) == 1, name
        assert rewards == [(line["step"], pytest.approx(line["reward"])) for line in project.metrics], name
        assert "says" in text, name
    from wandb.proto.wandb_internal_pb2 import Record

    found = map(Record.FromString, records(next(project.out.glob("trackers/wandb/wandb/offline-*/*.wandb"))))
    run = next(record.run for record in found if record.HasField("run"))
    assert [run.project, run.entity, run.display_name] == list(labels.values())
    assert not [path for path in project.out.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


def test_a_tracker_that_hangs_or_dies_holds_nothing_up_and_is_caught_up_later(project, unbroken):
    clients = "headway.trackers.clients"
    faults = [
        {"at": f"{clients}:TensorBoard.log", "call": 3, "do": "time.sleep(1e6)", "times": 99},
        {"at": f"{clients}:SwanLab.__init__", "do": "raise OSError('no login')", "times": 99},
    ]
    trackers = ["tensorboard", {"name": "swanlab", "offline": True}]
    output = project.run(trackers=trackers, faults=faults, deadlines={"tracker": 6}).output
    assert weights(project.out) == weights(unbroken.out)
    assert "no login" in project.incident("tracker-swanlab")
    assert "from the trackers" in output or "did not finish" in project.incident("tracker-tensorboard")

    assert "Already finished" in project.run(trackers=["tensorboard"], deadlines={}).output
    assert [step for step, _ in from_tensorboard(project.out / "trackers" / "tensorboard")[1]] == [1, 2, 3, 4, 5, 6]


def test_steps_that_are_sampled_again_replace_those_that_the_tracker_had(finished):
    from headway.config.trackers import CatchUp, Tracker
    from headway.store.metrics import MetricsLog
    from headway.trackers.worker import TrackerWorker

    feeder, tracker, log = TrackerWorker(), Tracker(name="tensorboard", samples_every=1), MetricsLog(finished.out)
    feeder.catch_up(CatchUp(tracker, finished.out, finish=False))
    log.rewind(3)
    for step in (4, 5):
        log.append({"step": step, "reward": 10 * step})
    time.sleep(1)  # TensorBoard names its files by the second
    feeder.catch_up(CatchUp(tracker, finished.out, finish=True))
    shown = from_tensorboard(finished.out / "trackers" / "tensorboard")[1]
    assert shown == [(line["step"], pytest.approx(line["reward"])) for line in finished.metrics]


def test_a_missing_client_is_named_before_anything_starts(project):
    (project.folder / "hide").mkdir()
    (project.folder / "hide" / "sitecustomize.py").write_text("import sys; sys.modules['wandb'] = None")
    path = os.pathsep.join([str(project.folder / "hide"), os.environ.get("PYTHONPATH", "")])
    output = project.run(trackers="wandb", code=2, prefix=[shutil.which("env"), f"PYTHONPATH={path}"]).output
    assert "pip install wandb" in output
    assert not project.out.exists()


@pytest.mark.slow
def test_the_names_of_evaluation_sets_reach_each_tracker(finished):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    from headway.store.metrics import MetricsLog

    finished.here(steps=7)
    line = finished.metrics[-1] | {"eval/hard/pass@8": 0.25}
    log = MetricsLog(finished.out)
    log.rewind(6)
    log.append(line)
    trackers = [{"name": name, "offline": True} for name in ("wandb", "tensorboard", "swanlab")]
    finished.run(trackers=trackers, env={"HOME": str(finished.folder)})
    assert finished.incidents == []
    folder = finished.out / "trackers"
    for pattern in ("wandb/wandb/offline-*/*.wandb", "swanlab/*/*.swanlab"):
        assert any(b"eval/hard/pass@8" in raw for path in folder.glob(pattern) for raw in records(path)), pattern
    events = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [(event.step, event.value) for event in events.Scalars("eval/hard/pass_8")] == [(7, 0.25)]
