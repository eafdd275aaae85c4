"""The adaptive curriculum."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from headway.algorithms.pass_rates import Estimate, PassRates
from headway.config import settings
from headway.controller.rollouts.curriculum import Curriculum
from headway.report import replies
from headway.run import Run
from headway.types import Completion, Group, Score, Task
from kit import lag
from kit.runs import KILL, Project, history, weights

# Of every three rows, one is never passed, one always, and one by about half of the replies.
MIXED = """
def low(completion_ids, n):
    return [[0, 1, sum(ids) % 2][n[0] % 3] for ids in completion_ids]
"""
SETTINGS = {"curriculum": "adaptive", "group_size": 8, "steps": 12, "eval": {"data": "data.jsonl", "every": 12}}
TASK = Task(row=0, prompt="a", prompt_ids=np.zeros(1, np.int32), columns={})


def group_of(*rewards):
    reply = Completion(ids=np.zeros(5, np.int32), sampled=np.ones(5, bool), logprobs=np.zeros(5), finish="eos")
    scores = [Score(total=reward) for reward in rewards]
    return Group(task=TASK, completions=[reply] * len(scores), texts=[""] * len(scores), scores=scores, version=0)


@pytest.fixture(scope="module")
def adaptive(tmp_path_factory, tiny):
    made = Project(tmp_path_factory.mktemp("adaptive"), tiny())
    made.reward(MIXED)
    made.here(**SETTINGS)
    return made


@pytest.mark.parametrize(("passes", "failures"), [(0, 3), (2, 6), (20, 0)])
def test_the_chance_of_a_signal_is_that_of_drawing_from_the_posterior(passes, failures):
    chance = np.random.default_rng(0)
    passed = chance.binomial(8, chance.beta(passes + 0.25, failures + 0.25, 100_000))
    estimate = Estimate(passes, failures, tied=True, length=1)
    assert estimate.chance_of_signal(8) == pytest.approx(np.mean((passed > 0) & (passed < 8)), abs=0.005)


@pytest.mark.parametrize(
    ("groups", "given", "share", "skipped_as"),
    [
        ([group_of(0, 1, 0)], {}, 1.0, None),
        ([group_of(0.1, 0.2, 0.3)] * 9, {}, 1.0, None),  # it never passes, and yet it teaches
        ([group_of(0, 0, 0)], {}, 0.28, "skipped_hopeless"),
        ([group_of(*[1] * 8)] * 9, {}, 0.1, "skipped_solved"),
        ([group_of(*[1] * 8)] * 9, {"explore": 0.5}, 0.5, "skipped_solved"),
        ([group_of(*[0.6] * 8)] * 9, {}, 0.1, "skipped_hopeless"),
        ([group_of(*[0.6] * 8)] * 9, {"solved_at": 0.5}, 0.1, "skipped_solved"),
    ],
)
def test_a_prompt_is_sampled_as_often_as_it_may_teach(groups, given, share, skipped_as):
    config = settings.validate(
        {"model": "m", "data": ["a"], "rewards": ["r.py:f"], "curriculum": {"name": "adaptive"} | given}
    )
    curriculum = Curriculum(config, PassRates().including(groups, config.curriculum.solved_at, remember=True), step=1)
    chosen = [choice for place in range(2000) if (choice := curriculum.choose(replace(TASK, place=place)))]
    assert len(chosen) / 2000 == pytest.approx(share, abs=0.03)
    assert {len(choice.prompt.seeds) for choice in chosen} == {3 if skipped_as else 8}
    skipped = 2000 - len(chosen)
    expected = {skipped_as: skipped, "tokens_saved": skipped * 8 * 5} if skipped else {}
    assert {name: value for name, value in curriculum.metrics([]).items() if value} == expected


def test_replies_go_to_the_prompts_that_teach_and_evaluation_takes_all(adaptive):
    groups = [group for batch in lag.batches_of(adaptive) for group in batch.groups]
    assert all(group.used == (len(group.scores) == 8) for group in groups)
    assert {group.task.row % 3 for group in groups if group.used} == {2}
    sampled = Counter(group.task.row % 3 for group in groups for _ in group.scores)
    assert sampled[2] / sampled.total() > 0.6  # they are 0.3 of the rows
    seen_before = set()
    revisited = {group.task.row for group in groups if group.task.row in seen_before or seen_before.add(group.task.row)}
    assert any(row % 3 != 2 for row in revisited)

    _, *lines = adaptive.metrics
    assert sum(line["screened_out"] for line in lines) == sum(not group.used for group in groups)
    assert all(sum(line[name] for line in lines) for name in ("skipped_solved", "skipped_hopeless", "tokens_saved"))
    assert lines[-1]["eval_episodes"] == 10


def test_the_report_lists_what_was_skipped(adaptive):
    line = adaptive.metrics[-1]
    skipped = replies.of_step(Run(adaptive.out), line["step"], held_out=False)["skipped"]
    assert len(skipped) == line["skipped_solved"] + line["skipped_hopeless"]
    assert all(each["ending"] == f"Row {each['row']} says" for each in skipped)


def test_a_restart_rebuilds_the_estimates_and_changes_no_bit(project, adaptive):
    project.reward(MIXED)
    project.run(faults=[{"at": "headway.store.journal:Journal.write", "do": KILL, "call": 7}], **SETTINGS)
    assert history(project.out) == history(adaptive.out)
    assert weights(project.out) == weights(adaptive.out)


def test_it_works_with_lag(project):
    project.reward(MIXED)
    project.here(**SETTINGS | {"max_lag": 2, "steps": 6})
    batches = lag.batches_of(project)
    assert all(group.task.row % 3 == 2 for batch in batches for group in batch.groups if group.used)
    assert all(any(group.used for group in batch.groups) for batch in batches)
    assert max(line.get("lag", 0) for line in project.metrics) <= 2


@pytest.mark.parametrize("max_lag", [0, 1])
def test_a_run_in_which_everything_ties_ends_with_the_usual_warning(project, max_lag):
    """The slow start has a run with lag put as many groups under way as it may."""
    project.reward("delays = [1]\ndef low(n): time.sleep(delays.pop() if delays else 0); return [0] * len(n)")
    output = project.here(**SETTINGS | {"steps": 3, "eval": None, "max_lag": max_lag, "recovery": {"patience": 1}})
    assert "Every group has had equal rewards for 3 steps" in output
