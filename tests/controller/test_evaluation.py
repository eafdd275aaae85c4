"""Named sets and sampled replies, in training and in `headway eval`."""

import json
import shutil
import sys
from pathlib import Path
from statistics import fmean

import pyarrow.parquet as pq
import pytest

import headway
from headway.cli import flags
from headway.config import settings as schema
from headway.config import unused
from headway.learner.learner import Learner
from headway.store import lock
from headway.store.evaluations import Evaluations
from headway.store.journal import Journal
from kit import inline, models
from kit.judge_server import fair
from kit.runs import STOPPABLE, Project, history, weights

SETS = {"easy": "easy.jsonl", "very-hard": "hard.jsonl"}
EVAL = {"sets": SETS, "samples": 4, "temperature": 0.8, "by": "level", "solved_at": 0.375, "every": 3}


def write_sets(project):
    project.write_rows("easy.jsonl", [{"prompt": f"Easy {n} says", "level": n % 2} for n in range(6)])
    project.write_rows("hard.jsonl", [{"prompt": f"Hard {n} says"} for n in range(3)])


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    """The default project with sampled sets. Use `run`, its copy, to change anything."""
    project = Project(tmp_path_factory.mktemp("trained"), tiny())
    write_sets(project)
    project.here(eval=EVAL)
    return project


@pytest.fixture
def run(trained, tmp_path):
    """A copy of that run. Its config.toml still names the original's data and rewards."""
    shutil.copytree(trained.folder, tmp_path / "copy")
    project = Project(tmp_path / "copy", trained.settings["model"])
    project.settings["eval"] = EVAL
    yield project
    project.clean_up()


def evaluate(project, *words):
    """Return the result of `headway eval`, and what it printed before that."""
    said, _, result = project.here("eval", *words, "--json").partition("{\n")
    return json.loads("{" + result), said


def texts_of(result):
    return [[sample["reply"] for sample in entry["samples"]] for entry in result["replies"]]


def held_out(project, step):
    return Journal(project.out).groups(step, held_out=True)


def test_evaluating_changes_nothing_that_training_learns(trained, unbroken):
    assert weights(trained.out) == weights(unbroken.out)
    without_eval = [{name: x for name, x in line.items() if "eval" not in name} for line in history(trained.out)]
    assert without_eval[1:] == history(unbroken.out)


def test_nor_does_it_with_long_prompts_whose_passes_are_kept_for_the_update(project, monkeypatch):
    project.write_rows("data.jsonl", [{"prompt": f"{n}" + " says" * 40} for n in range(2)])
    kept, prefill = [], Learner.prefill
    monkeypatch.setattr(
        Learner, "prefill", lambda *given: (prefill(*given), kept.append(len(given[0].policy.prefilled)))
    )
    project.here(steps=2, out="plain", memory={"micro_batch_tokens": 300})
    project.here(out="run", eval={"data": "data.jsonl", "samples": 2, "every": 1})
    assert weights(project.out) == weights(project.folder / "plain")
    assert project.launches or kept == [2, 2, 0, 2, 0, 2, 0]


def test_a_line_has_each_sets_figures_and_the_journal_names_the_sets(trained):
    line, groups = trained.metrics[-1], held_out(trained, 6)
    assert [group.task.eval_set for group in groups] == ["easy"] * 6 + ["very-hard"] * 3
    assert {group.task.eval_set for group in Journal(trained.out).groups(6)} == {None}
    rewards = [[score.total for score in group.scores] for group in groups]
    assert line["eval_reward"] == pytest.approx(fmean(map(fmean, rewards)))
    assert line["eval_episodes"] == 36
    for name, own in (("easy", rewards[:6]), ("very-hard", rewards[6:])):
        assert line[f"eval/{name}/reward"] == pytest.approx(fmean(map(fmean, own)))
        assert line[f"eval/{name}/reward_low"] < line[f"eval/{name}/reward"] < line[f"eval/{name}/reward_high"]
        assert line[f"eval/{name}/pass@4"] == fmean(max(each) >= 0.375 for each in own)
        assert line[f"eval/{name}/pass@1"] < line[f"eval/{name}/pass@2"] <= line[f"eval/{name}/pass@4"]
    assert line["eval/easy/reward/level=1"] == pytest.approx(fmean(map(fmean, rewards[1:6:2])))
    assert not [name for name in line if "very-hard" in name and "level" in name]


def test_a_journal_without_the_sets_column_reads(run):
    path = Journal(run.out).path(6, held_out=True)
    pq.write_table(pq.read_table(path).drop_columns("eval_set"), path)
    assert [group.task.eval_set for group in held_out(run, 6)] == [None] * 9


def test_one_set_is_greedy_and_keeps_its_name_in_run_json(project):
    output = project.here(steps=1, eval={"data": "data.jsonl", "limit": 3})
    identity = json.loads((project.out / "run.json").read_text())["identity"]
    assert identity["eval.data"] == f"{identity['data']} up to row 3"
    line = project.metrics[0]
    assert (line["eval_episodes"], line["eval/held_out/reward"]) == (3, line["eval_reward"])
    assert "solved" not in output
    result, said = evaluate(project, "run", "--seed", 5)
    assert texts_of(result) == [group.texts for group in held_out(project, 1)]
    assert (result["temperature"], result["advice"]) == (0, None)
    assert "seed has no effect" in said


def test_a_resume_evaluates_the_same_and_refuses_other_sets(project, trained):
    write_sets(project)
    project.reward(STOPPABLE)
    project.stop_after(3, eval=EVAL)
    refusal = project.here(code=2, eval=EVAL | {"sets": SETS | {"very-hard": "data.jsonl"}})
    assert "would corrupt: eval." in refusal
    project.here(eval=EVAL | {"sets": dict(reversed(SETS.items()))})
    for line, expected in zip(history(project.out), history(trained.out), strict=True):
        assert line == pytest.approx(expected)


def test_eval_of_a_run_repeats_its_own_and_keeps_the_result(run):
    output = run.here("eval", "run")
    (record,) = Evaluations(run.out).of_step(6)
    line, figures = run.metrics[-1], record.result["sets"]["easy"]
    assert record.result["reward"] == line["eval_reward"]
    assert all(line[f"eval/easy/{name}"] == value for name, value in figures.items() if name != "by")
    assert (record.rewards, record.overrides, list(record.data)) == (["low"], [], list(SETS))
    assert texts_of(Evaluations(run.out).find(record.key).result) == [group.texts for group in held_out(run, 6)]

    rows = [row.split() for row in output.splitlines()]
    assert ["set", "prompts", "reward", "95%", "interval", "pass@1", "pass@2", "pass@4", "mean@4"] in [
        r[:9] for r in rows
    ]
    assert ["easy", "6", f"{figures['reward']:.3f}", f"{figures['reward_low']:.3f}"] in [row[:4] for row in rows]
    assert {"level=0", "level=1", "very-hard", "(all)"} <= {row[0] for row in rows if row}

    shutil.rmtree(run.out / "checkpoints" / "step-6")
    shutil.copytree(run.out / "checkpoints" / "step-4", run.out / "checkpoints" / "step-6")
    assert Evaluations(run.out).of_step(6) == [] != Evaluations(run.out).all()


def test_a_settings_file_gives_the_base_models_score_and_seeds_go_by_the_prompt(run):
    shutil.rmtree(run.out / "checkpoints")
    (run.folder / "data.jsonl").unlink()  # the sets are all that it needs
    with inline.running():
        result = headway.evaluate(run.folder / "run.toml", quiet=True)  # from another working directory
    assert texts_of(result) == [group.texts for group in held_out(run, 0)]
    assert all(len(set(texts)) == 4 for texts in texts_of(result))
    assert "learn from" in result["advice"]
    assert not (run.out / "evaluations").exists()

    run.write_rows("moved.jsonl", [{"prompt": f"Easy {n} says"} for n in (4, 2, 2)])
    moved = texts_of(evaluate(run, "run.toml", "--eval.sets.other", "moved.jsonl", "--eval.samples", 2)[0])
    assert moved[:2] == [texts_of(result)[n][:2] for n in (4, 2)]
    assert moved[2] != moved[1]
    assert texts_of(evaluate(run, "run.toml", "--seed", 1)[0]) != texts_of(result)


def test_a_base_model_that_never_succeeds_is_sent_to_a_warm_up(project):
    project.reward("def low(completions, n): return [1 / 0 if k == 3 else 0 for k in n]")
    words = ("--data", "data.jsonl", "--rewards", "rewards.py:low", "--sampling.max_new_tokens", 2)
    output = project.here("eval", project.settings["model"], *words, "--eval.samples", 8, "--sampling.temperature", 0.5)
    assert "8 replies to each prompt, at temperature 0.5" in output
    assert "no effect" not in output
    assert "Left out for having no reward: 8 of the 80 replies" in output
    (row,) = [line.split() for line in output.splitlines() if line.startswith("held_out")]
    assert (row[1], row[-3:]) == ("9", ["0%", "0%", "100%"])
    assert 'Warm up with algorithm = "sft"' in output.splitlines()[-1]


def test_a_comparison_is_paired_and_reuses_only_the_very_same_evaluation(run):
    words = ("run", "--against", 0, "--rewards", "rewards.py:low")
    result, said = evaluate(run, *words)
    first, last = ([fmean(s.total for s in group.scores) for group in held_out(run, step)] for step in (0, 6))
    overall = result["comparison"]["overall"]
    assert overall["difference"] == pytest.approx(fmean(last) - fmean(first))
    assert overall["won"] == sum(new > old for new, old in zip(last, first, strict=True))
    assert (result["reward"], result["against"]["reward"]) == pytest.approx((fmean(last), fmean(first)))
    assert "Using" not in said
    assert [record.step for record in Evaluations(run.out).all()] == [0, 6]

    again, said = evaluate(run, *words)
    assert (again, said.count("Using")) == (result, 2)
    (torn,) = (run.out / "evaluations").glob("step-6-*")
    torn.write_text("".join(torn.read_text().splitlines(keepends=True)[:-1]))
    output = run.here("eval", *words)
    assert output.count("Using") == 1
    assert output.splitlines()[-1] == result["comparison"]["summary"]

    run.reward("def low(completion_ids): return [1 - x for x in plain(completion_ids)]")
    reversed_, said = evaluate(run, *words)
    assert "Using" not in said
    assert reversed_["comparison"]["overall"]["difference"] == pytest.approx(-overall["difference"])


@pytest.mark.slow
def test_other_settings_rows_or_weights_are_measured_afresh(run):
    model = shutil.copytree(run.settings["model"], run.folder / "model")
    words = ("run", "--against", "./model", "--eval.data", "easy.jsonl")
    evaluate(run, *words)
    assert evaluate(run, *words)[1].count("Using") == 2
    assert "Using" not in evaluate(run, *words, "--sampling.top_k", 5)[1]
    models.write(model, seed=1)
    assert evaluate(run, *words)[1].count("Using") == 1
    run.write_rows("easy.jsonl", [{"prompt": f"Easy {n} says", "level": 7} for n in range(6)])
    assert "Using" not in evaluate(run, *words)[1]


def test_another_run_gets_this_runs_prompts_rewards_and_sampling(run):
    other = {"lora": {"rank": 2}, "rewards": ["length"], "seed": 3, "chat": True, "sampling": {"max_new_tokens": 3}}
    run.here(out="other", steps=2, eval=None, **other)
    run.here("export", "other", "exported", "--checkpoint", 1)
    result, said = evaluate(run, "run", "--checkpoint", 4, "--against", "other@1")
    assert (result["comparison"]["name"], result["comparison"]["against"]) == ("step 4", "other@1")
    assert "other was trained with another chat" in said
    assert (result["against"]["length_max"], "rewards/low" in result["against"]) == (8, True)
    as_model, _ = evaluate(run, "run", "--checkpoint", 4, "--against", "exported")
    assert texts_of(as_model["against"]) == texts_of(result["against"]) != texts_of(result)
    assert not (run.folder / "other" / "evaluations").exists()
    assert [record.step for record in Evaluations(run.out).all()] == [None, 4, None]


def test_a_live_run_is_left_alone_and_an_unwritable_folder_costs_only_the_copy(run, monkeypatch):
    def contents():
        return {path: path.read_bytes() for path in run.out.rglob("*") if path.is_file()}

    monkeypatch.setattr(lock, "is_held", lambda folder: True)
    (run.out / "evaluations").write_text("in the way")  # unlike a mode, this stops root too
    before = contents()
    result, said = evaluate(run, "run", "--against", 4)
    assert "warning: The result is not kept" in said
    assert result["reward"] == run.metrics[-1]["eval_reward"]
    assert contents() == before


def test_a_secret_in_a_prompt_is_not_kept(run, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", 'open"sesame')
    run.write_rows("secret.jsonl", [{"prompt": 'Say open"sesame'}])
    evaluate(run, "run", "--data", "secret.jsonl")
    (path,) = (run.out / "evaluations").iterdir()
    assert "Say [redacted]" in path.read_text()
    assert "sesame" not in path.read_text()


def test_check_shows_the_sets(project):
    write_sets(project)
    output = project.here("check", "run.toml", eval=EVAL | {"share": 0.2})
    assert "11 held out (held_out 2, easy 6, very-hard 3), 4 sampled replies each, by level" in output
    output = project.here("check", "run.toml", "--eval.by", "levl", code=2)
    assert 'no column "levl". Beside the prompt they have: n, level. Did you mean "level"?' in output


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --eval.temperature 0", "all 4 samples would be the same reply"),
        ("run --eval.sets a.jsonl", "give each set a name"),
        ("run --eval.sets.a/b easy.jsonl", "'a/b' cannot name a set"),
        ("run --eval.sets.held_out easy.jsonl --eval.share 0.5", "Rename the one in sets"),
        ("run --against 99", "its steps are 1 to 6"),
        ("run --against run@soon", 'no checkpoint "soon"'),
        ("run --against run.toml", "is a settings file"),
        ("run --against ./missing", "there is no folder"),
        ("run.toml --against 4", "is not a run"),
        ("missing.toml", "There is no settings file"),
    ],
)
def test_bad_input_is_refused(trained, words, message):
    assert message in trained.here("eval", *words.split(), code=2)
    assert not (trained.out / "evaluations").exists()


def test_a_sets_flag_keeps_its_name_and_joins_the_files_sets(trained, monkeypatch):
    monkeypatch.chdir(trained.folder)
    given = flags.parse(
        ["--eval.sets.very-hard", "a.jsonl", "b.jsonl", "--eval.sets.new=c.jsonl", "--eval.solved-at", "2"]
    )
    settings = schema.load("run.toml", given).eval
    a, b, c, easy = (str(trained.folder / f"{name}.jsonl") for name in ("a", "b", "c", "easy"))
    assert (settings.sets, settings.solved_at) == ({"easy": easy, "very-hard": {a: 1, b: 1}, "new": c}, 2)


def test_a_sampling_setting_is_idle_in_eval_only_where_it_is_not_used():
    def idle(**held_out):
        config = schema.validate({"model": "-", "data": "-", "rewards": "length", "eval": {"data": "-", **held_out}})
        names = ["seed", "sampling.top_p", "sampling.temperature", "group_size"]
        return [name for name in names if unused.in_eval(config, [name])]

    assert idle() == idle(temperature=0) == ["seed", "sampling.top_p", "sampling.temperature", "group_size"]
    assert idle(samples=2) == ["group_size"]
    assert idle(temperature=0.5) == ["sampling.temperature", "group_size"]


def test_a_judge_sets_each_sample_against_its_own_rival(project, judge):
    project.settings["model"] = models.write_caller(project.folder / "caller", "zz", "yy", "yz")
    held = {"data": "data.jsonl", "samples": 3, "limit": 4}
    project.here(judge=judge.settings, rewards=None, steps=2, optimizer={"lr": 0.1}, eval=held)
    run = headway.open_run(project.out)
    pairs = list(zip(run.episodes(2, held_out=True), run.episodes(0, held_out=True), strict=True))
    margins = [fair(new.messages) - fair(old.messages) for new, old in pairs]
    assert len(margins) == 12
    assert any(margins)
    assert [new.reward for new, _ in pairs] == [(margin > 0) + (margin == 0) / 2 for margin in margins]
    result, _ = evaluate(project, "run", "--against", 0)
    assert (result["win_rate"], result["against"]["win_rate"]) == (project.metrics[-1]["eval_win_rate"], 0.5)


def assert_cold_replies_are_alike(project):
    """Near a temperature of 0 the samples agree, while those of training do not."""
    assert all(len(group.texts) == 3 and len(set(group.texts)) == 1 for group in held_out(project, 0))
    assert any(len(set(group.texts)) > 1 for group in Journal(project.out).groups(1))


def test_episodes_with_turns_are_sampled_at_the_evaluations_temperature(calling):
    project = calling(models.call("add", a=1, b=2))
    (project.folder / "tools.py").write_text("def add(a: int, b: int) -> int:\n    return a + b\n")
    held = {"data": "data.jsonl", "limit": 3, "samples": 3, "temperature": 1e-4}
    assert "learn from" in project.here(tools=["tools.py:add"], steps=1, eval=held)
    assert_cold_replies_are_alike(project)
    result, _ = evaluate(project, "run", "--eval.temperature", 1)
    assert result["tool_calls"] > 0
    assert any(len(set(texts)) > 1 for texts in texts_of(result))


@pytest.mark.slow
def test_vllm_samples_at_the_evaluations_temperature_with_the_same_seeds_at_each_step(project):
    fake = [sys.executable, str(Path(models.__file__).with_name("fake_vllm.py"))]
    held = {"data": "data.jsonl", "limit": 3, "samples": 3, "temperature": 1e-4}
    project.here(sampler={"name": "vllm", "command": fake}, steps=1, eval=held)
    assert_cold_replies_are_alike(project)
    shutil.rmtree(project.out)
    project.here(optimizer={"lr": 1e-12}, eval=held | {"temperature": 1})
    before, after = ([group.texts for group in held_out(project, step)] for step in (0, 1))
    assert before == after
    assert all(len(set(texts)) == 3 for texts in before)
