"""A real vLLM server loads what headway writes for multimodal models and with PEFT's options.

A run compares the server's log-probs of a probe with the learner's after each update, so misnamed weights end it.
"""

import pytest

from inference.test_real_vllm import SAMPLER, offline, pytestmark  # noqa: F401

HEADS = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}  # as its CPU needs
CASES = {
    "rslora": ("gemma3", HEADS, {"use_rslora": True}),
    "weights": ("gemma3", HEADS, {"rank": 0}),
}


@pytest.mark.parametrize("case", CASES)
def test_it_samples_from_the_learners_weights(project, offline, tiny, case):  # noqa: F811
    kind, shape, lora = CASES[case]
    sampler = SAMPLER | {"args": [*SAMPLER["args"], "--language-model-only"]}
    project.run(model=tiny(kind, **shape), lora=lora, steps=2, sampler=sampler, optimizer={"lr": 3e-3}, **offline)
    assert all(line["sampler_gap"] < 0.01 for line in project.metrics if line["step"])
