"""A checkpoint loads as its own class, with only the right parameters trained."""

import json
from pathlib import Path

import pytest
import torch

from headway.config import settings
from headway.model_ref import locate
from headway.models import loading
from headway.models.anatomy import encoder_parameters
from kit import vision

CPU = torch.device("cpu")


def config_for(folder, **given):
    return settings.load(None, {"model": folder, "data": ["x"], "rewards": ["length"], **given})


@pytest.mark.parametrize("kind", vision.FAMILIES)
def test_a_multimodal_checkpoint_loads_as_its_own_class_with_its_encoder_frozen(tiny, kind):
    folder = tiny(kind)
    source = locate(folder, "model")
    [own_class] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    for given in ({}, {"lora": {"rank": 0}}, {"lora": {"rank": 0}, "train_layers": 1}):
        policy = loading.load(source, config_for(folder, **given), CPU, torch.bfloat16)
        encoder = encoder_parameters(policy.model)
        assert type(policy.model).__name__ == own_class
        assert encoder and policy.trained and not encoder.keys() & policy.trained.keys()
        assert not any("lora" in name for name in encoder)
        assert {parameter.dtype for parameter in encoder.values()} == {torch.bfloat16}
        assert {parameter.dtype for parameter in policy.trained.values()} == {torch.float32}
    config = config_for(folder)
    critic = loading.load(source, config, CPU, torch.float32, trunk=True)
    evaluated = loading.load_frozen(source, config, CPU, torch.float32)
    planned = loading.load(source, config, torch.device("meta"), torch.float32)
    assert {type(policy.model).__name__ for policy in (critic, evaluated, planned)} == {own_class}
