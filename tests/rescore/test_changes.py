"""What `rescore` says of an edited reward."""

import json
import shlex
import tracemalloc

import numpy as np
import pytest

from headway.controller.rescoring.comparison import Comparison
from headway.controller.rescoring.onset import onset
from headway.store import lock
from headway.store.journal import Journal
from headway.types import DataCursor, Group, Score, StepMetadata, Task
from kit import inline
from kit.runs import sample_of
from kit.scoring import reply_of

FIXED = """
import time

def fixed(completions):
    return [0.0 if "hack" in text else 1.0 if "good" in text else 0.5 for text in completions]

def fussy(completions):
    return [1 / ("hack" not in text) for text in completions]

def broken(completions):
    raise KeyError("oops")

def slow(completions):
    time.sleep(60)
"""
BROKEN = ("broken", "KeyError: 'oops'")
OLD = {"good": 1.0, "fair": 0.5, "hack \x1b[2J": 2.0}


def group_of(texts, row=0, rewards=None):
    task = Task(row=row, prompt=f"Row {row}", prompt_ids=np.array([5], np.int32), columns={})
    scores = [Score(total=value, parts={"old": value}) for value in rewards or map(OLD.get, texts)]
    return Group(task=task, completions=[reply_of([7] * 500) for _ in texts], texts=texts, scores=scores, version=0)


@pytest.fixture
def hacked(copied, write):
    """Forty steps of four groups. One reply at step 3 is a hack, and from step 21 more and more are."""
    write("my rewards.py", FIXED)
    good, fair, hack = OLD
    for step in range(1, 41):
        hacks = 1 if step == 3 else max(0, min(12, step - 20))
        groups = [group_of([good, *(hack if 4 * n + g < hacks else fair for n in range(3))], g) for g in range(4)]
        metadata = StepMetadata(step=step, lr=0, critic_lr=0, max_new_tokens=999, position=DataCursor(), metrics={})
        Journal(copied).write(step, groups, metadata)
    return copied


def test_a_stray_change_is_told_from_the_start_of_the_hack(hacked, rescore):
    result = rescore(hacked, "--rewards", "my rewards.py:fixed")
    assert (result["episodes"], result["changed"]) == (640, 1 + sum(range(13)) + 8 * 12)
    assert (result["first_changed_step"], result["first_reranked_step"], result["rising_from_step"]) == (3, 3, 21)
    assert result["reranked_groups"] == result["reversed_groups"] == 1 + 1 + 2 + 3 + 17 * 4
    assert [(each["old_reward"], each["new_reward"]) for each in result["moved_most"]] == [(2, 0)] * 5
    fork = ["--fork", f"{hacked}@20", "--rewards", "my rewards.py:fixed", "--out", f"{hacked}-fork"]
    assert shlex.split(result["fork_command"]) == ["headway", "train", *fork]

    code, output = inline.command("rescore", hacked, "--rewards", "my rewards.py:fixed")
    assert (code, "\x1b" in output, len(output.splitlines()) < 45) == (0, False, True)
    assert result["fork_command"] in output
    assert "fork at step 2 instead" in output
    assert ["37-39", "1.75", "0.25", "100%", "75%", "#" * 15] in [line.split() for line in output.splitlines()]


def test_a_part_of_the_run_gives_no_step_to_fork_at(hacked, rescore):
    result = rescore(hacked, "--rewards", "my rewards.py:fixed", "--steps", "30:", "--row", 2, "--seed", 4)
    assert (result["episodes"], result["first_changed_step"], result["fork_command"]) == (44, 30, None)
    assert "seed has no effect" in result["said"]


def test_a_failure_is_no_score_and_comes_with_its_command(hacked, rescore):
    result = rescore(hacked, "--rewards", "my rewards.py:fussy", "--steps", ":3")
    assert (result["failed"], result["new_reward"], result["first_failure"]["new_reward"]) == (1, 1, None)
    words = ["--debug", "--steps", "3", "--group", "0", "--rewards", "my rewards.py:fussy"]
    assert shlex.split(result["debug_command"]) == ["headway", "rescore", str(hacked), *words]
    assert not (hacked / "incidents" / "inputs").exists()


@pytest.mark.parametrize(("name", "said"), sample_of([BROKEN, ("slow", "in slow")], BROKEN))
def test_a_reward_that_never_works_ends_the_command(hacked, name, said):
    reward = f'{{use = "my rewards.py:{name}", split = false}}'
    words = ["--rewards", reward, "--deadlines.reward", 0.5, "--group", 0, "--recovery.patience", 1]
    code, output = inline.command("rescore", hacked, *words)
    assert (code, "every episode failed" in output, said in output) == (3, True, True), output


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--steps", "9"], "It has steps 1 to 4"),
        (["--steps", "x"], "a range such as"),
        (["--row", "99"], "is of that group or row"),
        (["--rewards", "none.py:f"], "There is no file"),
        (["--rewards", "exact"], 'needs a column "answer"'),
        (["--rewardz", "length"], 'Did you mean "rewards"'),
        (["--judge.weight", "2"], "has no judge"),
        (["--incident", "../../x"], "keeps no input"),
        (["--incident", "x", "--row", "1"], "Remove --steps"),
    ],
)
def test_bad_input_is_refused(trained, words, said):
    code, output = inline.command("rescore", trained.out, *words)
    assert (code, said in output) == (2, True), output


def test_the_real_command_starts_no_learner_and_takes_no_lock(copied, project):
    held = lock.Lock(copied)
    try:
        learner = {"at": "headway.learner.client.client:LearnerClient.start", "do": "pass", "never": True}
        command = project.run("rescore", copied, "--json", faults=[learner])
    finally:
        held.close()
    assert json.loads(command.output)["changed"] == 0


@pytest.mark.slow
def test_memory_does_not_grow_with_the_journal(hacked, rescore):
    def peak(steps):
        tracemalloc.start()
        rescore(hacked, "--rewards", "my rewards.py:fixed", "--steps", steps)
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return most

    rescore(hacked, "--rewards", "my rewards.py:fixed", "--steps", 1)
    tokens_of_a_step = 16 * 500 * 9  # bytes
    assert peak(":24") - peak(":4") < 5 * tokens_of_a_step


@pytest.mark.parametrize(
    ("old", "new", "counts"),
    [
        ([1, 2], [10, 20], (2, 0, 0)),
        ([1, 2], [2, 2], (1, 1, 0)),
        ([1, 2], [2, 1], (2, 1, 1)),
        ([1, 2], [1, None], (1, 1, 0)),
        ([0.1 + 0.2, 0.3, None], [0.3, 0.1 + 0.2, None], (0, 0, 0)),
    ],
)
def test_what_counts_as_a_change(old, new, counts):
    comparison = Comparison()
    comparison.add(1, 0, group_of(["a"] * len(old), rewards=old), [Score(total=value) for value in new])
    result = comparison.result()
    assert (result["changed"], result["reranked_groups"], result["reversed_groups"]) == counts


def test_the_onset_is_found_in_noise_and_noise_alone_has_none():
    random = np.random.default_rng(0)
    steps = np.arange(200)

    def found(rates):
        return [onset(list(random.binomial(64, rates) / 64), [8] * 200) for _ in range(50)]

    assert found(np.full(200, 0.1)) == found(np.linspace(0.5, 0, 200)) == [None] * 50
    assert all(95 <= step <= 112 for step in found(np.clip((steps - 100) / 50, 0.02, 0.9)))
    assert onset([1.0] * 9, [8] * 9) is onset([0.0] * 9, [8] * 9) is onset([], []) is None
