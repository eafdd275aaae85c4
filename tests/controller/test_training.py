"""Whole runs: what they learn, what they leave on disk, and how they resume."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
from statistics import fmean

import datasets
import peft
import pyarrow.parquet as pq
import pytest
import torch
import transformers

import headway
from headway.algorithms.registry import presets
from kit import inline, models
from kit.runs import PATIENCE, Project, history, sample_of, until, weights


@pytest.mark.parametrize("name", [name for name, preset in presets().items() if not preset.supervised])
def test_every_preset_raises_the_reward(project, name):
    algorithm = {"name": name} | ({"overlong_filter": False} if name == "dapo" else {})  # this model seldom stops
    project.here(algorithm=algorithm, steps=25, group_size=8, checkpoint={}, lora={"rank": 0})
    rewards = [line["rewards/low"] for line in project.metrics]
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.2


def test_the_run_folder_is_plain_files(unbroken):
    run = headway.open_run(unbroken.out)
    assert [line["step"] for line in run.metrics()] == [1, 2, 3, 4, 5, 6]
    wanted = "seconds reward loss grad_norm completion_tokens failed_episodes entropy clip_fraction cut_off tied"
    assert {*wanted.split(), "length_mean", "rewards/low"} <= run.metrics()[0].keys()
    assert sorted(path.name for path in run.path.glob("checkpoints/*")) == ["step-2", "step-4", "step-6"]
    assert {path.suffix for path in run.path.glob("checkpoints/*/*")} == {".json", ".safetensors"}
    assert pq.read_table(run.path / "episodes" / "step-000001.parquet").num_rows == 2  # a prompt is stored once
    episodes = run.episodes(step=1)
    assert [episode.group for episode in episodes] == [0] * 4 + [1] * 4
    assert fmean(episode.reward for episode in episodes) == run.metrics()[0]["reward"]
    for episode in episodes:
        assert len(episode.token_ids) == len(episode.trained) == len(episode.sampler_logprobs)
        assert models.tokenizer().decode(episode.token_ids[: episode.trained.index(True)]) == episode.prompt
    assert sorted(e.row for step in range(1, 6) for e in run.episodes(step)[::4]) == list(range(10))
    assert (run.status()["state"], run.status()["processes"], run.config["lora"]["alpha"]) == ("finished", [], 32)


PPO = {
    "algorithm": {"name": "ppo", "epochs": 2, "minibatches": 2, "reward_scale": "running"},
    "kl": {"coef": 0.05, "target": 0.5, "horizon": 20},
    "optimizer": {"lr": 1e-2, "schedule": "cosine", "warmup_steps": 2},
    "lora": {"rank": 0},
    "train_layers": 1,
    "group_size": 1,
    "eval": {"data": "data.jsonl", "every": 3},
}


@pytest.mark.parametrize("recipe", sample_of(["grpo", "ppo"], "ppo"))
def test_a_killed_run_resumes_exactly(project, tmp_path, tiny, recipe):
    settings = PPO | {"critic": {"model": tiny("qwen2"), "warmup_steps": 3}} if recipe == "ppo" else {}
    settings |= {"steps": 9, "checkpoint": {"every": 5}}  # an epoch is 5 steps
    whole = Project(tmp_path / "whole", tiny())
    whole.here(**settings)
    for _ in range(2):  # in mid-epoch before any checkpoint, and then after one at the epoch's end
        hold = {"at": "headway.store.metrics:MetricsLog.append", "call": 4, "do": "time.sleep(999)", "times": 2}
        done = headway.open_run(project.out).step if project.out.exists() else -1 if recipe == "ppo" else 0
        command = project.start(faults=[hold], **settings)
        command.expect(f"step {done + 3}/")
        until(command.fired, "the hold")
        command.process.send_signal(signal.SIGKILL)
        command.finish(-signal.SIGKILL)
        assert headway.open_run(project.out).status()["state"] == "interrupted"
    project.here()
    assert history(project.out) == history(whole.out)
    assert weights(project.out) == weights(whole.out)
    if recipe == "ppo":
        assert len({line["kl_coef"] for line in project.metrics[1:]}) == 9
        assert {name.partition(".")[0] for name in weights(project.out)} >= {"policy", "critic", "value_head"}


def test_a_moved_run_extends_but_refuses_what_would_corrupt_it(finished, unbroken):
    assert "Already finished" in finished.here()
    files = {path: path.read_bytes() for path in finished.out.rglob("*") if path.is_file() and path.name != "lock"}
    assert "lora.rank was 16 and is now 4" in finished.here("train", "run.toml", "--lora.rank", 4, code=2)
    assert "steps is 3" in finished.here("train", "run.toml", "--steps=3", code=2)
    finished.write_rows("other.jsonl", [{"prompt": "Another"}])
    assert "data is not the same" in finished.here("train", "run.toml", "--data", "other.jsonl", code=2)
    assert all(path.read_bytes() == content for path, content in files.items() if path.suffix != ".log")

    finished.reward("def low(completion_ids, **_): return [2 * x for x in plain(completion_ids)]")
    assert "reward code has changed" in finished.here("train", "run.toml", "--steps", 8)
    assert history(finished.out)[:6] == history(unbroken.out)
    assert json.loads((finished.out / "final" / "headway.json").read_text()) == {"step": 8}


@inline.running()
def test_the_python_entrance_with_chat_data_closures_and_evaluation(tiny, tmp_path):
    rows = [{"question": [{"role": "user", "content": f"Say {n}"}], "bonus": n} for n in range(4)]
    offset = 100

    async def bonus(prompts, completions, bonus, trainer_state, log_metric, log_extra, **_):
        assert (prompts[0][0], completions[0][0]["role"]) == ({"role": "system", "content": "Be brief."}, "assistant")
        log_metric("seen", trainer_state.global_step)
        log_extra("why", ["because"] * len(completions))
        return [offset + n - 50 * abs(trainer_state.global_step - 2) for n in bonus]

    run = headway.train(
        model=tiny(),
        data=datasets.Dataset.from_list(rows),
        prompt_column="question",
        system_prompt="Be brief.",
        rewards=[headway.Reward(use=bonus, weight=0.5), lambda completions: [None] * len(completions), "length"],
        sampling=headway.Sampling(max_new_tokens=20, eos_token_ids=list(range(3, 60))),
        eval={"data": rows[:2], "every": 2},
        checkpoint={"keep": 1, "every": 1},
        steps=5,
        out=tmp_path / "run",
    )
    assert [line["step"] for line in run.metrics() if "eval_reward" in line] == [0, 2, 4, 5]
    assert sorted(path.name for path in run.path.glob("checkpoints/*")) == ["step-2", "step-5"]  # the best, the last
    assert run.metrics()[3]["logged/seen"] == 2
    for episode in run.episodes(3):
        assert episode.rewards == {"bonus": 100 + episode.row, "lambda": None, "length": -sum(episode.trained) / 100}
        assert episode.reward == pytest.approx(episode.rewards["bonus"] / 2 + episode.rewards["length"])
        assert episode.extras == {"why": "because"}
        assert (episode.finish == "eos") == (episode.token_ids[-1] == 0 or 3 <= episode.token_ids[-1] < 60)


def test_exports_give_the_adapters_logits_and_train_on(finished, tiny):
    def logits(model):
        return model(torch.tensor([list(range(5, 30))])).logits

    load, merged = transformers.AutoModelForCausalLM.from_pretrained, finished.folder / "merged"
    adapted = logits(peft.PeftModel.from_pretrained(load(tiny()), finished.out / "final"))
    assert (adapted - logits(load(tiny()))).abs().max() > 0.5
    finished.here("export", "run", merged, "--merge")
    torch.testing.assert_close(logits(load(merged)), adapted, atol=1e-4, rtol=1e-4)
    assert transformers.AutoTokenizer.from_pretrained(merged).chat_template == models.TEMPLATE
    assert transformers.GenerationConfig.from_pretrained(merged).eos_token_id == 0
    assert "is not empty" in finished.here("export", "run", merged, code=2)

    finished.here("export", "run", "earlier", "--checkpoint", 2)
    earlier = logits(peft.AutoPeftModelForCausalLM.from_pretrained(finished.folder / "earlier"))
    assert not torch.allclose(earlier, adapted, atol=1e-2)

    first_steps = []
    for start, rank in (("merged", 0), ("run/final", 16)):
        finished.here(model=start, out=f"from-{rank}", steps=2, kl={"coef": 0.1}, lora={"rank": rank})
        run = headway.open_run(finished.folder / f"from-{rank}")
        assert abs(run.metrics()[0]["kl"]) < 1e-4 < abs(run.metrics()[1]["kl"])  # the reference is where it started
        first_steps.append([episode.token_ids for episode in run.episodes(1)])
    assert first_steps[0] == first_steps[1]
    assert not torch.allclose(logits(load(finished.folder / "from-0" / "final")), adapted, atol=1e-2)


def test_eval_scores_a_run_and_its_final_folder_alike(finished):
    def evaluate(*words):
        output = finished.here("eval", *words, "--data", "data.jsonl", "--json")
        return json.loads(output[output.index("{\n") :])

    of_run = evaluate("run")
    as_model = ("--rewards", "rewards.py:low", "--sampling.max_new_tokens", 8, "--dtype", "float32")
    assert len(of_run["replies"]) == 10
    assert (of_run.pop("step"), of_run.pop("checkpoint")) == (6, str(finished.out / "checkpoints" / "step-6"))
    assert evaluate("run/final", *as_model) == of_run


def test_users_own_advantage_and_loss(project, unbroken):
    (project.folder / "parts.py").write_text(
        "def centre(rewards): return rewards - rewards.mean()\n"
        "def reinforce(logprobs, old_logprobs, advantages): return -2 * advantages * logprobs\n"
    )
    project.here(algorithm={"advantage": "parts.py:centre", "loss": "parts.py:reinforce"}, steps=1)
    assert project.metrics[0]["grad_norm"] == pytest.approx(2 * unbroken.metrics[0]["grad_norm"], rel=1e-4)


@pytest.mark.slow
def test_a_reward_model_scores_as_it_does_by_itself(project, tmp_path):
    kind = transformers.AutoModelForSequenceClassification
    folder = models.write(tmp_path / "critic", "qwen2", head=kind, id2label={0: "BAD", 1: "GOOD"})
    assert "BAD, GOOD" in project.here(rewards=[{"model": folder}], code=2)
    project.here(rewards=[{"model": folder, "label": "good", "batch_size": 3}], steps=1)
    model, tokenizer = kind.from_pretrained(folder), transformers.AutoTokenizer.from_pretrained(folder)
    for episode in headway.open_run(project.out).episodes(1):
        logits = model(**tokenizer(episode.prompt + episode.text, return_tensors="pt")).logits
        assert episode.reward == pytest.approx(logits.softmax(-1)[0, 1].item(), abs=1e-4)


def test_dynamic_sampling_replaces_tied_groups(project):
    project.reward("def low(completion_ids, n): return plain(completion_ids) if n[0] % 2 else [0.35] * len(n)")
    project.here(algorithm={"resample": 5})
    rows = [row for path in project.out.glob("episodes/*") for row in pq.read_table(path).to_pylist()]
    assert sum(row["used"] for row in rows) == 12
    assert {row["row"] % 2 for row in rows if row["used"]} == {1}


def test_check_tries_everything_and_writes_nothing(project):
    output = project.run("check", "run.toml").output
    assert {line.split()[0] for line in output.splitlines()} >= {
        "data",
        "template",
        "memory",
        "disk",
        "reward",
        "Ready",
    }
    assert not project.out.exists()
    project.reward("def low(completions): raise KeyError('gold')")
    assert "KeyError: 'gold'" in project.here("check", "run.toml", code=2)


@pytest.mark.from_scratch
def test_a_script_needs_no_main_guard_and_the_caller_loads_no_torch(project):
    script = (
        "import sys, headway\n"
        f"run = headway.train(model={project.settings['model']!r}, data=['a', 'b'], sampling={{'max_new_tokens': 4}},\n"
        "    rewards=[lambda completions: [len(text) for text in completions]], quiet=True)\n"
        "print(run.path.name, run.step, len(run.episodes(1)), 'torch' in sys.modules)\n"
    )
    (project.folder / "job.py").write_text(script)
    done = subprocess.run(
        [sys.executable, "job.py"], cwd=project.folder, capture_output=True, text=True, timeout=PATIENCE
    )
    assert done.stdout.splitlines()[-1] == "job 1 64 False", done.stderr


def test_a_terminal_gets_a_live_panel_in_which_text_stays_text(project):
    project.write_rows("data.jsonl", [{"prompt": "\x1b]0;owned\x07 [bold]x"}])
    project.reward("def low(completion_ids): time.sleep(0.4); return plain(completion_ids)")
    ours, theirs = pty.openpty()
    command, screen = project.start(stdout=theirs, env={"TERM": "xterm", "COLUMNS": "120"}), bytearray()
    os.close(theirs)

    def watch():
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError):
            while True:
                screen.extend(terminal.read(4096))

    (watcher := threading.Thread(target=watch)).start()
    command.finish()
    watcher.join(PATIENCE)
    for shown in (b"tokens/s", b" left", b"reply", b"waiting for the reward low", rb"\x1b]0;owned\x07 [bold]x"):
        assert shown in screen
    assert b"\x1b]0;" not in screen
