"""A real vLLM server loads the adapters and weights that headway writes for multimodal models.

VLLM_PYTHON must have torchvision, without which vLLM cannot import these models.
"""

import pytest
from inference.test_real_vllm import SAMPLER, offline, pytestmark  # noqa: F401

from kit import vision

# vLLM's CPU kernels take only some sizes of head.
HEADS = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
SHAPES = {
    "gemma3": HEADS | {"initializer_range": 0.03},  # with larger weights it only repeats its last token
    "qwen3_5": HEADS | {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "initializer_range": 0.03},
}
LORAS = {"rslora": {"use_rslora": True}, "weights": {"rank": 0}}


@pytest.mark.parametrize(("kind", "lora"), [("qwen3_5", "rslora"), ("qwen3_5", "weights"), ("gemma3", "rslora")])
def test_it_samples_from_the_learners_weights(project, offline, tmp_path, monkeypatch, kind, lora):  # noqa: F811
    if kind == "qwen3_5":
        monkeypatch.setitem(vision.FAMILIES[kind].text["rope_parameters"], "mrope_section", [8, 4, 4])
    model = vision.write(tmp_path / "model", kind, vocab_size=320, **SHAPES[kind])
    sampler = SAMPLER | {"args": [*SAMPLER["args"], "--language-model-only"]}
    settings = {"model": model, "lora": LORAS[lora], "dtype": "bfloat16", "optimizer": {"lr": 3e-3}, "steps": 3}
    project.run(sampler=sampler, recovery={"restarts": 0}, **settings | offline)
    assert all(line["grad_norm"] > 0 and line["sampler_gap"] < 0.02 for line in project.metrics)
