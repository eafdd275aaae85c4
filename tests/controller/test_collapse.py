"""A run that training ruins is named, and one that learns or only wavers is not."""

import re
import shlex

import numpy as np
import pytest

import headway
from headway.controller import collapse
from kit.runs import sample_of

PROMPTS = 8


def lines(**columns):
    steady = {"reward": 0.6, "reward_std": 0.3, "sampled_entropy": 1.0}
    rows = zip(*columns.values(), strict=True)
    return [{"step": n, **steady, **dict(zip(columns, row, strict=True))} for n, row in enumerate(rows, 1)]


def first_alarm(history, prompts=PROMPTS, supervised=False):
    found = (collapse.in_steps(history[:end], prompts, supervised=supervised) for end in range(1, len(history) + 1))
    return next(((step, each.kind, each.last_good) for step, each in enumerate(found, 1) if each), None)


@pytest.mark.parametrize(
    ("name", "sound", "ruined", "kind"),
    [
        ("reward", 0.6, 0.05, "reward"),
        ("reward", -1.0, -3.0, "reward"),
        ("sampled_entropy", 1.0, 6.0, "entropy"),
        ("sampled_entropy", 1.0, 0.01, "entropy"),
        ("kl", 0.1, 5.0, "kl"),
        ("teacher_kl", 0.6, 5.0, "kl"),
        ("loss", 1.0, 8.0, "loss"),
    ],
)
def test_a_sign_is_named_after_three_steps_and_a_blip_is_not(name, sound, ruined, kind):
    supervised = name == "loss"
    # Step 21 was sampled from the weights of step 20, so those are the first bad ones.
    assert first_alarm(lines(**{name: [sound] * 20 + [ruined] * 9}), supervised=supervised) == (23, kind, 19)
    assert not first_alarm(lines(**{name: [sound] * 20 + [ruined] * 2 + [sound] * 9}), supervised=supervised)


def test_a_model_that_grows_certain_as_it_learns_has_not_collapsed():
    assert not first_alarm(lines(reward=[0.2] * 4 + [1.0] * 20, sampled_entropy=[2.0] * 4 + [0.01] * 20))


@pytest.mark.parametrize("prompts", sample_of([2, 8, 64], 8))
@pytest.mark.parametrize("rate", [0.05, 0.5, 0.9])
def test_noise_seldom_raises_the_alarm(prompts, rate):
    """The worst case: all the replies to a prompt score alike. There are 20 runs of 100 steps."""
    random = np.random.default_rng(0)
    alarms = 0
    for _ in range(20):
        rewards = (random.random((100, prompts)) < rate).astype(float)
        alarms += bool(first_alarm(lines(reward=rewards.mean(1).tolist(), reward_std=rewards.std(1).tolist()), prompts))
    assert alarms <= 1


@pytest.mark.parametrize(
    ("training", "held_out", "named"),
    [(0.9, [0.5, 0.7, 0.4, 0.4], True), (0.9, [0.5, 0.7, 0.65, 0.65], False), (0.4, [0.5, 0.7, 0.4, 0.4], False)],
)
def test_a_held_out_reward_that_falls_while_trainings_rises(training, held_out, named):
    history = lines(reward=[0.4] * 15 + [training] * 15)
    evaluated = [
        {"step": 10 * n, "eval_reward": reward, "eval_reward_std": 0.5, "eval_episodes": 100}
        for n, reward in enumerate(held_out)
    ]
    found = collapse.in_evaluations(evaluated, history, PROMPTS)
    assert (found and found.last_good) == (10 if named else None)


@pytest.mark.parametrize(("prompts", "named"), [(100, True), (8, False)])
def test_a_held_out_reward_that_falls_off_a_cliff_needs_enough_prompts(prompts, named):
    scores = [(0, 0.27, 0.44), (10, 0.05, 0.22)]
    evaluated = [
        {"step": n, "eval_reward": x, "eval_reward_std": std, "eval_episodes": prompts} for n, x, std in scores
    ]
    assert bool(collapse.in_evaluations(evaluated, lines(reward=[0.0] * 10), PROMPTS)) == named


def test_a_run_that_a_huge_learning_rate_ruins_is_named_and_its_fork_command_works(project):
    project.reward("def low(completion_ids): return [len(set(ids)) / 16 for ids in completion_ids]")
    project.here(steps=4, sampling={"max_new_tokens": 16}, optimizer={"lr": 1e-4}, lora={"rank": 0})
    output = project.here(steps=14, optimizer={"lr": 30.0})  # a resume, so the history comes from the disk
    assert output.count("seems to have collapsed") == 1
    (name,) = project.incidents
    command = shlex.split(re.search(r"`(headway train --fork .*?)`", project.incident(name))[1])
    assert command[3] == f"{project.out}@4"
    assert "seems to have collapsed" not in project.here(*command[1:-1], "1e-4")
    assert headway.open_run(project.folder / "run-fork").step == 14
