"""`make test-peers`: the real reasoning-gym."""

import itertools
import json

import pytest

from headway.config.sandbox import Sandbox
from headway.data.reasoning_gym_rows import rows
from headway.rewards.reasoning_gym_scorer import ReasoningGymReward, evaluates_answers

pytestmark = pytest.mark.slow
SUMS = "reasoning-gym:chain_sum?min_terms=2&max_terms=2&min_digits=1&max_digits=1"


def scores(spec, replies):
    row = next(rows(spec))
    replies = [reply.format(row["answer"]) for reply in replies]
    return ReasoningGymReward(Sandbox(seconds=2))(replies, [spec] * len(replies), [row["entry"]] * len(replies))


def test_the_splits_share_no_question_even_where_there_are_few():
    trained = {json.dumps(row["prompt"]) for row in itertools.islice(rows(SUMS), 3000)}
    held_out = [json.dumps(row["prompt"]) for row in rows(f"{SUMS}&split=test")]
    assert 5 < len(held_out) == len(set(held_out)) < 100 < len(trained)
    assert not trained & set(held_out)


def test_the_last_answer_is_scored():
    assert scores(SUMS, ["<answer>x</answer> or <answer> {} </answer>", "{}", "<answer>x</answer>"]) == [1, 1, 0]


def test_a_scorer_that_evaluates_the_reply_runs_in_the_sandbox(tmp_path):
    for name in ("countdown", "n_queens", "binary_matrix", "spiral_matrix", "string_insertion", "puzzle24"):
        assert evaluates_answers(f"reasoning-gym:{name}")
    assert not evaluates_answers(SUMS)
    writes = f"open('{tmp_path}/written', 'w')"
    right, *wrong = scores("reasoning-gym:n_queens?n=5&max_remove=3", ["x", writes, "9**9**9**9", "exit()"])
    assert max(right, *wrong) < 1 and not (tmp_path / "written").exists()
    assert scores("reasoning-gym:countdown", ["9**9**9**9", "<answer>{}</answer>"]) == [0, 1]


def test_one_line_gives_data_reward_and_held_out_set(project):
    project.here(data=SUMS, rewards=None, steps=2, eval={"limit": 4})
    project.here(steps=3)
    assert project.metrics[-1]["eval_episodes"] == 4 and "rewards/reasoning_gym" in project.metrics[-1]
    assert 'Did you mean "chain_sum"' in project.here(code=2, data="reasoning-gym:chain_sums", out="other")


@pytest.mark.parametrize("name", ["arc_agi", "rearc", "gsm_symbolic", "word_ladder", "pool_matrix", "mini_sudoku"])
def test_a_tasks_own_answer_scores_1(name):
    assert scores(f"reasoning-gym:{name}?split=test", ["<answer>{}</answer>"]) == [1]


def test_evaluating_a_file_takes_the_held_out_split(project):
    project.settings |= {"data": SUMS, "rewards": None}
    held_out = len(list(rows(f"{SUMS}&split=test")))
    assert f'"episodes": {held_out}' in project.here("eval", "run.toml", "--json")
