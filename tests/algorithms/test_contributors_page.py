"""The algorithm on the contributor's page, taken from that page."""

import re
import shutil
from pathlib import Path

import pytest
from test_losses import assert_same, numbers, our_loss, trl_inputs, trl_trainer
from trl import GRPOConfig, GRPOTrainer

import headway
from headway.algorithms import registry
from headway.config.algorithm import Algorithm
from kit.runs import weights

PAGE = Path(__file__).parents[2] / "docs" / "contributing.md"
(CODE,) = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.S)


@pytest.mark.parametrize("seed", range(3))
def test_its_loss_and_gradient_equal_trls(monkeypatch, seed):
    exec(CODE, names := {})
    preset = names["PRESET"]
    monkeypatch.setattr(registry, "losses", lambda: preset.losses)
    new, old, sampled, reference, advantages = numbers(seed, per_token=False)
    ours = our_loss(Algorithm.model_construct(**preset.settings), 0, new, old, sampled, reference, advantages)

    trainer = trl_trainer(new, loss_type="sapo")
    trainer.args.sapo_temperature_pos = GRPOConfig.sapo_temperature_pos
    trainer.args.sapo_temperature_neg = GRPOConfig.sapo_temperature_neg
    inputs = trl_inputs(advantages, old_per_token_logps=old, sampling_per_token_logps=sampled)
    assert_same(ours, GRPOTrainer._compute_loss(trainer, None, inputs), new)


@pytest.mark.slow
def test_that_one_file_makes_the_command_train_with_it(project, tmp_path, monkeypatch):
    twice = {"epochs": 2}  # with one update a step, every loss here has the same gradient
    assert 'no algorithm "sapo"' in project.here(algorithm={"name": "sapo"}, code=2)
    project.here(algorithm=twice | {"scale": "group", "aggregation": "sequence"}, steps=2, out="clipped")

    copy = shutil.copytree(Path(headway.__file__).parent, tmp_path / "src" / "headway")
    (copy / "algorithms" / "presets" / "sapo.py").write_text(CODE)
    monkeypatch.setenv("PYTHONPATH", str(copy.parent))
    project.run(algorithm=twice | {"name": "sapo"}, out="run")
    assert all(line["grad_norm"] > 0 and "clip_fraction" not in line for line in project.metrics)
    assert weights(project.out) != weights(project.folder / "clipped")
