"""The figures of an evaluation and of a comparison, from scores made up for the purpose."""

import numpy as np
import pytest

from headway.api.comparison import compare
from headway.config.evaluation import Eval
from headway.controller.eval_summary import MOST_VALUES, EvalSummary
from headway.types import Group, Score, Task


def summary_of(by_prompt, levels=(), **settings):
    """by_prompt: each prompt's rewards, with None for a failure."""
    groups = []
    for row, rewards in enumerate(by_prompt):
        columns = {"level": levels[row]} if levels else {}
        task = Task(row=row, prompt="", prompt_ids=np.zeros(1, np.int32), columns=columns, eval_set="a")
        scores = [Score(total=reward, failure="raised" if reward is None else None) for reward in rewards]
        groups.append(Group(task=task, completions=[], texts=[], scores=scores, version=0))
    return EvalSummary(groups, Eval(data="-", samples=len(by_prompt[0]), **settings))


def test_a_failure_is_not_a_wrong_answer():
    figures = summary_of([[1, 1, None, None], [1, 0, 0, 0], [0, 0, 0, 0], [None] * 4]).overall
    assert figures["reward_low"] < figures["reward"] < figures["reward_high"]
    del figures["reward_low"], figures["reward_high"]
    rates = {"pass@1": 1.25 / 3, "pass@2": 1.5 / 3, "pass@4": 1 / 2, "mean@4": 1.25 / 3}
    shares = {"always_solved": 1 / 3, "sometimes_solved": 1 / 3, "never_solved": 1 / 3}
    assert figures == pytest.approx({"prompts": 3, "reward": 1.25 / 3} | rates | shares)


def test_with_no_reward_at_all_there_are_no_figures():
    summary = summary_of([[None, None]])
    assert set(summary.overall.values()) == {0, None}
    assert summary.advice() is summary.doubt() is None


def test_more_samples_of_the_same_prompts_do_not_pass_for_more_prompts():
    one, many = (summary_of([[1] * samples, [0] * samples] * 5).overall for samples in (1, 16))
    assert (one["reward_low"], one["reward_high"]) == (many["reward_low"], many["reward_high"])


@pytest.mark.parametrize(
    ("rewards", "settings", "solved", "doubted"),
    [
        ([0, 0, 0, 1], {}, 0.25, False),
        ([0, 0.1, 0, 0.1], {}, 0, False),
        ([0, 0.5, 0.2, 0.7 + 0.2 + 0.1], {}, 0.25, False),
        ([0.1, 0.2, 0.3, 0.4], {}, 0, True),
        ([0, 1, 2, 2], {}, 0.75, True),
        ([0, 1, 2, 2], {"solved_at": 2}, 0.5, False),
        ([-1, -1, -1, 0], {"solved_at": 0}, 0.25, False),
    ],
)
def test_what_counts_as_solved(rewards, settings, solved, doubted):
    summary = summary_of([rewards], **settings)
    assert summary.overall["pass@1"] == solved
    assert ("eval.solved_at" in (summary.doubt() or "")) == doubted


@pytest.mark.parametrize(
    ("by_prompt", "words"),
    [
        ([[0, 0]] * 19 + [[0, 1]], 'never solved, so RL has little to learn from. Warm up with algorithm = "sft"'),
        ([[0, 0.1]] * 4, 'partial rewards, which vary on 100%. Warm up with algorithm = "sft"'),
        ([[1, 1]] * 4, "Use harder prompts"),
        ([[1, 1], [0, 0]], "middling difficulty"),
        ([[1, 0], [0, 0]], "There is something to learn from: 50%"),
    ],
)
def test_the_advice_fits_the_shares(by_prompt, words):
    assert words in summary_of(by_prompt).advice()


def test_a_breakdown_is_ordered_bounded_and_plain_text():
    by = summary_of([[1], [0], [1], [0], [1]], [10, 9, 10, None, "a\x1b[2J\nb"], by="level").sets["a"]["by"]
    assert {value: part["reward"] for value, part in by.items()} == {"9": 0, "10": 1, "a\\x1b[2J b": 1, "(none)": 0}
    assert list(by)[:2] == ["9", "10"]

    by = summary_of([[1]] * 102, [*range(100), 99, 99], by="level").sets["a"]["by"]
    assert (len(by), by["99"]["prompts"], list(by)[-1]) == (MOST_VALUES, 3, "(other)")
    assert sum(part["prompts"] for part in by.values()) == 102


def result_of(by_row):
    replies = [{"set": "a", "row": row, "samples": [{"reward": x} for x in each]} for row, each in by_row.items()]
    return {"sets": {"a": {}}, "replies": replies}


def test_a_comparison_pairs_by_row_and_leaves_out_what_one_side_lacks():
    ours = result_of({0: [1, 1], 1: [0, None], 2: [1, 0], 3: [None, None], 4: [1, 1]})
    theirs = result_of({3: [1, 1], 2: [0, 1], 1: [1, 0], 0: [0, 0]})
    compared = compare(ours, theirs, "new", "old")
    overall = compared["overall"]
    assert [overall[key] for key in ("prompts", "won", "lost", "tied", "verdict")] == [3, 1, 1, 1, "noise"]
    assert (overall["difference"], compared["unpaired"]) == (pytest.approx(0.5 / 3), 2)
    assert compared["summary"].startswith("The difference could be noise: new scores 0.167 higher than old")


def test_pairing_shows_a_gain_that_the_spread_between_prompts_would_hide():
    old = result_of({row: [row / 40] for row in range(30)})
    new = result_of({row: [row / 40 + 0.02] for row in range(30)})
    assert compare(new, old, "new", "old")["overall"]["verdict"] == "better"
    assert "more than noise: old scores 0.02 lower than new" in compare(old, new, "old", "new")["summary"]
    assert "There is no difference" in compare(old, old, "a", "b")["summary"]
    assert "cannot be compared" in compare(old, result_of({0: [None]}), "a", "b")["summary"]
