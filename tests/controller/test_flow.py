"""Groups are scored and written as they end, and a restart in mid-step keeps those that had."""

from collections import Counter
from dataclasses import replace

import pytest

from headway.picture import Picture, PlacedPicture
from headway.store.journal import Journal
from headway.store.pending import PendingGroups
from headway.types import ScoredGroup
from kit.runs import history, weights
from kit.vision import png

# The second call of step 3 waits until the first one's group is on the disk, and then signals the controller.
INTERRUPTED = """
import glob

def first(name):
    try:
        return bool(open(name, "x"))
    except FileExistsError:
        return False

def low(completion_ids, n, trainer_state, log_metric):
    if trainer_state.global_step == 2 and not first("one") and first("two"):
        while not glob.glob("run/episodes/pending/*.arrow"): time.sleep(0.01)
        os.kill(os.getppid(), signal.{signal})
        time.sleep(60)
    print(trainer_state.global_step + 1, n[0], file=open("calls", "a"))
    return plain(completion_ids)
"""


def calls_of(project):
    return Counter((project.folder / "calls").read_text().splitlines())


def test_a_kill_in_mid_step_repeats_no_finished_call_and_changes_no_bit(project, unbroken):
    project.reward(INTERRUPTED.format(signal="SIGKILL"))
    assert "SIGKILL" in project.run().output
    assert list(calls_of(project).values()) == [1] * 12
    assert history(project.out) == history(unbroken.out)
    assert weights(project.out) == weights(unbroken.out)
    assert not list(project.out.glob("episodes/pending/*"))


@pytest.mark.parametrize("change", ["code", "settings"])
def test_a_group_that_was_made_otherwise_is_not_kept(project, change):
    project.reward(source := INTERRUPTED.format(signal="SIGINT"))
    project.here(code=130, steps=3)
    if change == "code":
        project.reward(source.replace("return plain(completion_ids)", "return plain(completion_ids)[::-1]"))
    project.here(sampling={"max_new_tokens": 8 if change == "code" else 9})
    assert sorted(calls_of(project).values()) == [1] * 5 + [2]


def test_a_group_is_scored_while_the_next_is_sampled(project):
    project.reward("def low(completion_ids): return open('scored', 'w') and plain(completion_ids)")
    hold = "time.sleep(0.02)\nif os.path.exists('scored'): open('overlapped', 'w')"
    decode = {"at": "headway.inference.builtin.model_runner:ModelRunner.decode", "do": hold, "times": 9999}
    project.run(steps=1, prompts_per_step=8, memory={"sampling_rows": 4}, faults=[decode])
    assert (project.folder / "overlapped").exists()


def test_a_pending_group_comes_back_whole_or_not_at_all(tmp_path, unbroken):
    group = Journal(unbroken.out).groups(1)[0]
    picture = Picture.of(png(1))
    group = replace(group, task=replace(group.task, pictures=(PlacedPicture(picture, 0, 1),)))
    pending, place = PendingGroups(tmp_path), group.task.place
    pending.write(ScoredGroup(group, {"logged/x": [0.5, 1.0]}), 1, "key", rest=False)

    back, logged = pending.read(place, "key", rest=False)
    assert logged == {"logged/x": [0.5, 1.0]}
    assert back.task.pictures[0].picture.data == picture.data
    assert [each.logprobs.tobytes() for each in back.completions] == [
        each.logprobs.tobytes() for each in group.completions
    ]
    assert pending.read(place, "another", rest=False) is None
    assert pending.read(place, "key", rest=True) is None
    (path,) = tmp_path.glob("episodes/pending/*")
    whole = path.read_bytes()
    for damaged in (b"", whole[:-9], whole[:-40] + bytes([whole[-40] ^ 1]) + whole[-39:]):
        path.write_bytes(damaged)
        assert pending.read(place, "key", rest=False) is None
