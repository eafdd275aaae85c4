"""PEFT's options and fused experts on a GPU, in half precision."""

import pytest
from gpu.test_learner import assert_gradient_is_the_cpus

from kit.local import uneven_groups

OPTIONS = {
    "dora": ("qwen2", {"use_dora": True}),
    "saved": ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "norm"]}),
    "experts": ("qwen3_moe", {"targets": ["all-linear", "experts"]}),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", OPTIONS)
def test_the_gradient_is_the_cpus(tiny, case):
    kind, options = OPTIONS[case]
    assert_gradient_is_the_cpus(tiny(kind), "bfloat16", uneven_groups(), lora=options)
