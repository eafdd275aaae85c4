"""Every full-size recipe gets a memory plan from its model's shape. `make examples` runs the small ones."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from headway import protocol
from headway.config import settings
from headway.learner.worker import LearnerWorker
from headway.model_ref import ModelRefs, locate

EXAMPLES = Path(__file__).parents[2] / "examples"
FIELDS = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
QWEN = {  # shape, vocabulary, tied embeddings, billions of parameters
    "1.5B": ((1536, 8960, 28, 12, 2), 151936, True, 1.54),
    "3B": ((2048, 11008, 36, 16, 2), 151936, True, 3.09),
    "7B": ((3584, 18944, 28, 28, 4), 152064, False, 7.62),
}
CARDS = {"gsm8k": (1, 24), "maths": (1, 24), "countdown": (2, 80), "summaries": (1, 80), "dialogue": (1, 24)}


def shape_of(name, folder):
    shape, vocabulary, tied, billions = QWEN[re.search(r"[\d.]+B", name)[0]]
    config = transformers.Qwen2Config(
        vocab_size=vocabulary, tie_word_embeddings=tied, **dict(zip(FIELDS, shape, strict=True))
    )
    with torch.device("meta"):
        assert round(transformers.Qwen2ForCausalLM(config).num_parameters() / 1e9, 2) == billions
    config.save_pretrained(folder)
    return locate(str(folder), "model")


def plan(name, folder, gigabytes):
    config = settings.load(EXAMPLES / name / "run.toml", {})
    policy = shape_of(config.model, folder)
    sources = ModelRefs(
        policy=policy, tokenizer=policy, critic=policy if config.critic and config.critic.model else None
    )
    load = protocol.Load(config=config, sources=sources, prompt_tokens=config.max_prompt_tokens, search_path=[])
    request = protocol.PlanMemory(load=load, gpu_bytes=gigabytes << 30)
    return LearnerWorker().answer(request)


@pytest.mark.parametrize("name", CARDS)
def test_a_full_size_recipe_fits_its_cards(tmp_path, name):
    cards, gigabytes = CARDS[name]
    found = plan(name, tmp_path, gigabytes)
    print(name, [round(sum(device.parts.values()) / 2**30, 1) for device in found.devices], found.limits)
    assert (len(found.devices), found.fits) == (cards, True)
    assert not plan(name, tmp_path, gigabytes // 6).fits


def test_check_plans_for_cards_that_are_not_here(project, tmp_path):
    words = ("check", EXAMPLES / "maths" / "run.toml", "--model", shape_of("3B", tmp_path / "shape").name, "--card-gb")
    assert "policy weights 6.0 GB" in project.here(*words, 24)
    assert "does not fit" in project.here(*words, 6, code=2)


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*/*.toml")), ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_recipe_validates(path):
    config = settings.load(path, {})
    assert all(callable(function.load()) for function in config.functions if function.spec != "reasoning_gym")


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("<answer>1</answer> no: <answer> (6 - 2) / 3 * 3 </answer>", 1.0),
        ("<answer>6 - 2</answer>", 0.1),
        ("<answer>6**3**3**2</answer>", 0.1),
        ("<answer>6 * 2 / (3 - 3)</answer>", 0.1),
        ("<answer>__import__('os')</answer>", 0.1),
        ("(6 - 2) / 3 * 3", 0.0),
    ],
)
def test_the_countdown_checker(reply, score):
    check = settings.load(EXAMPLES / "countdown" / "run.toml", {}).rewards[0].use.load()
    assert check([[{"content": reply}]], [[3, 2, 6, 3]], [4]) == [score]
