"""Whole supervised runs, and a run as the next one's model."""

import json

import pytest

import headway
from headway.store.journal import Journal
from kit import models
from kit.pictures import with_pictures
from kit.runs import adapter, history, sample_of

ROWS = [{"prompt": f"Row {n} says", "answer": " yes"} for n in range(10)]
EXACT = "def low(completions, answer): return [float(a == b) for a, b in zip(completions, answer)]"


@pytest.fixture
def project(project):
    project.write_rows("data.jsonl", ROWS)
    project.reward(EXACT)
    project.settings |= {"algorithm": "sft", "completion_column": "answer", "rewards": None, "group_size": None}
    project.settings["sampling"] = None
    return project


def test_a_warm_up_learns_its_rows_and_is_the_next_runs_model(project):
    assert "trained   ' yes<|end|>'" in project.here("check", "run.toml")
    whole = {"lora": {"rank": 0}, "steps": 20, "eval": {"share": 0.2, "every": 10}}
    output = project.here(**whole)
    assert "warning" not in output
    losses = [line["eval_loss"] for line in project.metrics if "eval_loss" in line]
    assert losses[0] > 5 > 1 > losses[2]
    run = headway.open_run(project.out)
    assert {episode.text for episode in run.episodes(1)} == {" yes"}
    assert run.status()["features"]["paged_cache"] == {"on": False, "why": "nothing is sampled"}
    assert "step-20" in project.here("export", "run", "best", "--checkpoint", "best")
    assert json.loads(project.here("eval", "run", "--json", "--quiet"))["loss"] == pytest.approx(losses[2], abs=1e-4)

    then = {"algorithm": "grpo", "completion_column": None, "rewards": ["rewards.py:low"], "steps": 1}
    assert "was trained with another" not in project.here(model="run", out="next", **then)
    assert headway.open_run(project.folder / "next").metrics()[0]["eval_reward"] == 1
    assert "trained with another system_prompt" in project.here("check", "run.toml", system_prompt="Be brief.")


def test_rewards_score_held_out_prompts_which_need_no_completion(project):
    project.write_rows("held_out.jsonl", [{"prompt": "Row x says", "wanted": 1}])
    project.reward("def low(completions): return [len(text) for text in completions]")
    project.here(rewards=["rewards.py:low"], eval={"data": "held_out.jsonl"}, steps=1)
    assert all(line["eval_reward"] is not None and "eval_loss" not in line for line in project.metrics)
    assert project.metrics[1]["reward"] is None
    assert "held_out.jsonl, line 1 has no reply to learn" in project.here(rewards=None, out="other", code=2)


def test_an_unfinished_run_is_no_model(finished):
    (finished.out / "status.json").write_text('{"state": "stopped"}')  # while it was being extended
    assert "has not finished" in finished.here(model="run", out="next", code=2)
    (finished.out / "status.json").unlink()
    (finished.out / "final").rename(finished.folder / "elsewhere")
    assert "has not finished" in finished.here(model="run", out="next", code=2)


@pytest.mark.slow
def test_the_runs_tools_are_in_the_prompt_as_they_are_in_an_episode(project):
    (project.folder / "tools.py").write_text('def look() -> str:\n    """Look round."""\n    return "xx"\n')
    project.write_rows("data.jsonl", [{"prompt": [{"role": "user", "content": "Go"}], "answer": "Gone"}])
    project.here(tools=["tools.py:look"], steps=1, sampling={"max_new_tokens": 2})
    project.here(algorithm="grpo", completion_column=None, rewards=["length"], out="played")
    taught, played = (Journal(project.folder / run).groups(1)[0].task for run in ("run", "played"))
    assert "Look round" in models.tokenizer().decode(taught.prompt_ids)
    assert taught.prompt_ids.tolist() == played.prompt_ids.tolist()


@pytest.mark.parametrize("rule", sample_of(["skip", "truncate", "error"], "skip"))
def test_a_row_longer_than_the_context_follows_long_prompts(project, tiny, rule):
    project.write_rows("data.jsonl", [ROWS[0], {"prompt": "Long", "answer": "x" * 99}])
    given = {
        "model": tiny(max_position_embeddings=64),
        "sampling": {"max_new_tokens": 8},
        "long_prompts": rule,
        "steps": 1,
    }
    output = project.here(**given, code=2 if rule == "error" else 0)
    if rule == "error":
        assert "line 2 has 104 tokens with its completion" in output
    else:
        assert ("rows over 64 with their completion, such as" in output) == (rule == "skip")
        assert project.metrics[0]["length_max"] == {"skip": 5, "truncate": 60}[rule]


@pytest.mark.slow
def test_two_learners_learn_the_same(project):
    project.here(out="one", steps=2)
    project.run(out="run", cluster={"learners": 2, "shard": True})
    for one, two in zip(history(project.folder / "one"), history(project.out), strict=True):
        assert (two["loss"], two["grad_norm"]) == pytest.approx((one["loss"], one["grad_norm"]), rel=1e-3)
    assert adapter(project.out / "final").keys() == adapter(project.folder / "one/final").keys()


@pytest.mark.slow
def test_a_prompt_may_have_a_picture(project, tiny):
    with_pictures(project, tiny("idefics3"))
    project.here(completion_column="n", steps=2)
    assert all(line["grad_norm"] > 0 for line in project.metrics)
    assert Journal(project.out).groups(1)[0].task.pictures


def test_settings_of_sampling_are_said_to_be_idle(project):
    output = project.here("check", "run.toml", "--sampling.top_p", "0.9", "--group_size", "4", "--rewards", "length")
    assert all(name in output.partition("no effect")[0] for name in ("sampling.top_p", "group_size", "rewards"))
