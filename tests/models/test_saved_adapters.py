"""An adapter from TRL or PEFT loads whole or is refused, and all of it comes out again."""

import json

import peft
import pytest
import safetensors.torch
import torch
import transformers

import headway
from headway.config import settings
from headway.model_ref import locate
from headway.models import loading
from kit import vision
from kit.adapters import assert_same_logits, exported, load_whole, logits, tensors_in, write_adapter
from kit.local import Local
from kit.runs import sample_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
TEXT_ONLY = transformers.AutoModelForCausalLM
ADAPTERS = {
    "own class": ("qwen3_5", None, {"target_modules": "all-linear"}),
    "text-only class": ("qwen3_5", TEXT_ONLY, {"target_modules": "all-linear"}),
    "text-only patterns": (
        "qwen3_5",
        TEXT_ONLY,
        {
            "target_modules": r"model\.layers\.[01]\.mlp\..*_proj",
            "rank_pattern": {r"^model.layers.0.mlp.up_proj": 2},
            "alpha_pattern": {"model.layers.1.mlp.up_proj": 30},
            "modules_to_save": ["model.norm", "lm_head"],
        },
    ),
    "tower too": ("gemma3", None, {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector"]}),
    "embeddings": ("llama", None, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
    "tied": (
        "gemma3_text",
        None,
        {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "biases": ("qwen2", None, {"target_modules": ["q_proj"], "bias": "all"}),
    "some tokens": ("llama", None, {"target_modules": ["q_proj"], "trainable_token_indices": [5, 7]}),
    "dora": ("llama", None, {"target_modules": ["q_proj"], "use_dora": True, "use_rslora": True}),
    "experts": ("qwen3_moe", None, {"target_modules": ["q_proj", "gate_proj", "up_proj", "down_proj"]}),
}


def load(folder, dtype=torch.float32):
    config = settings.load(None, {"model": str(folder), "data": ["x"], "rewards": ["length"]})
    return loading.load(locate(str(folder), "model"), config, torch.device("cpu"), dtype)


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("case", ADAPTERS)
def test_an_adapter_loads_whole_and_comes_out_whole(tiny, tmp_path, case):
    kind, trained_as, options = ADAPTERS[case]
    theirs = write_adapter(tmp_path / "sft", tiny(kind), trained_as, **options)
    with theirs.disable_adapter():
        without = logits(theirs)
    assert not torch.allclose(without, logits(theirs), atol=0.01)
    local = Local(str(tmp_path / "sft"), fast_path=False)
    assert_same_logits(local.learner.policy.model, theirs)
    result = exported(local.perturb(), tmp_path / "result")
    assert len(tensors_in(result)) == len(tensors_in(tmp_path / "sft"))
    assert_same_logits(load_whole(result, tiny(kind)), local.learner.policy.model)
    assert_same_logits(load(result).model, local.learner.policy.model)


@pytest.mark.parametrize("kind", sample_of(list(vision.FAMILIES), "gemma3"))
def test_the_part_in_the_tower_is_frozen_and_not_rounded(tiny, tmp_path, kind):
    write_adapter(tmp_path / "sft", tiny(kind), target_modules="all-linear")
    local = Local(str(tmp_path / "sft"), dtype="bfloat16", fast_path=False).perturb()
    before, after = tensors_in(tmp_path / "sft"), tensors_in(exported(local, tmp_path / "result"))
    of_text = {key for key in before if "language_model" in key or "text_model" in key}
    assert before.keys() == after.keys() > of_text
    assert {key for key in before if not torch.equal(before[key], after[key])} == of_text
    assert any("also adapts the vision tower" in notice for notice in local.loaded.notices)


def test_modules_to_save_are_not_rounded_on_their_way_in(tiny, tmp_path):
    write_adapter(tmp_path, tiny(), target_modules=["q_proj"], modules_to_save=["lm_head"])
    loaded = load(tmp_path, torch.bfloat16).trained["lm_head.modules_to_save.default.weight"]
    assert torch.equal(loaded, tensors_in(tmp_path)["base_model.model.lm_head.weight"])


def test_the_name_of_a_shared_experts_layer_does_not_reach_the_fused_experts(tiny, tmp_path):
    names = ["gate_proj", "up_proj", "down_proj"]
    full_names = [f"model.layers.{number}.mlp.shared_expert.{name}" for number in range(3) for name in names]
    theirs = write_adapter(tmp_path, tiny("qwen3_next"), target_modules=full_names)
    edit_config(tmp_path, target_modules=names)  # as PEFT shortens a longer list
    policy = load(tmp_path)
    assert len(policy.trained) == 2 * len(full_names)
    assert_same_logits(policy.model, theirs)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target_modules": ["q_proj"]}, r"no place for, such as \S+layers.0.self_attn.v_proj.lora_A.weight"),
        ({"target_modules": ["q_proj", "v_proj", "o_proj"]}, r"lacks .* \S+layers.0.self_attn.o_proj.lora_A.weight"),
        ({"modules_to_save": ["lm_head"]}, r"lacks .* base_model.model.lm_head.weight"),
        ({"r": 8}, "size mismatch for .*q_proj"),
    ],
)
def test_an_adapter_that_does_not_fit_is_refused(tiny, tmp_path, changes, message):
    write_adapter(tmp_path, tiny(), target_modules=["q_proj", "v_proj"])
    edit_config(tmp_path, **changes)
    with pytest.raises(headway.InputError, match=message):
        load(tmp_path)


def test_an_adapter_under_unknown_names_is_refused(tiny, tmp_path):
    write_adapter(tmp_path, tiny("qwen3_5"), target_modules=["q_proj"])
    renamed = {key.replace("language_model", "thinker"): x for key, x in tensors_in(tmp_path).items()}
    safetensors.torch.save_file(renamed, tmp_path / "adapter_model.safetensors")
    with pytest.raises(headway.InputError, match=r"no place for, such as \S+thinker"):
        load(tmp_path)


def test_an_adapter_of_the_tower_alone_is_refused(tiny, tmp_path):
    write_adapter(tmp_path, tiny("qwen3_5"), target_modules=["qkv"])
    with pytest.raises(headway.InputError, match="nothing would be trained"):
        load(tmp_path)


def test_pefts_auto_classes_find_a_multimodal_base(tiny, tmp_path):
    local = Local(tiny("qwen3_5", vocab_size=280), fast_path=False).perturb()
    result = exported(local, tmp_path / "result")
    for auto_class in (peft.AutoPeftModel, peft.AutoPeftModelForCausalLM):
        assert_same_logits(auto_class.from_pretrained(result), local.learner.policy.model)
