"""A tiny model of each family, in half precision on a GPU, against plain transformers in float32 on the CPU."""

import pytest

from kit import families
from kit.local import assert_same_gradient
from kit.runs import sample_of

# A mixture of experts may route a token elsewhere when it is rounded, which moves more than the rounding does.
ALLOWED = {
    "float16": {"logprob_error": 0.02, "gradient_error": 0.05},
    "bfloat16": {"logprob_error": 0.1, "gradient_error": 0.25},
}
KERNELS = {"flash_attention": "flash attention", "decode_kernel": "Triton", "cuda_graphs": "CUDA graphs"}


@pytest.mark.parametrize("family", sample_of(families.FAMILIES, "Qwen3.5", "GPT-OSS"))
def test_logprobs_and_gradients_are_those_of_transformers(tiny, family):
    for rank, dtype in ((0, "float16"), (4, "bfloat16")):
        local = families.learner(tiny, families.FAMILIES[family], device="cuda", dtype=dtype, lora={"rank": rank})
        families.assert_equals_transformers(local, **ALLOWED[dtype])
    used = ", ".join(name for feature, name in KERNELS.items() if feature in local.features)
    families.assert_in_the_manual(family, on_the_simulated_GPU=used or "plain")


def test_flash_attention_gives_the_sinks_their_gradient(tiny):
    local = families.learner(tiny, "gpt_oss", device="cuda", dtype="float16", lora={"rank": 0})
    assert "flash_attention" in local.features
    batch = families.samples(local)
    ours, truth = families.gradient(local, batch), families.Truth(local).gradient(batch)
    assert_same_gradient(*({n: g for n, g in found.items() if n.endswith("sinks")} for found in (ours, truth)), 0.05)
