"""PEFT's LoRA options and fused experts, against PEFT itself."""

import numpy as np
import pytest
import torch
from peft.tuners import lora

import headway
from headway.config import settings
from headway.inference.vllm import support
from headway.model_ref import locate
from headway.models import loading
from kit.adapters import IDS, assert_same_logits, exported, load_whole, logits, own_class
from kit.local import Local, assert_same_gradient, uneven_groups
from kit.runs import sample_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
EXPERTS = {"targets": ["all-linear", "experts"]}
OPTIONS = {
    "rslora": ("llama", {"use_rslora": True}),
    "dora": ("qwen2", {"use_dora": True}),
    "dora-conv1d": ("gpt2", {"use_dora": True}),
    "saved": ("llama", {"modules_to_save": ["lm_head", "embed_tokens", "norm", "down_proj"]}),
    "saved-tied": ("gemma3", {"modules_to_save": ["lm_head"]}),
    "saved-multimodal": ("qwen3_5", {"modules_to_save": ["embed_tokens", "norm"]}),
    "delta-net": ("qwen3_5_text", {"targets": ["all-linear", "out_proj"]}),
    "experts": ("qwen3_moe", EXPERTS),
    "experts-alone": ("mixtral", {"targets": ["experts.down_proj"]}),
    "experts-transposed": ("gpt_oss", EXPERTS),
    "experts-shared": ("qwen3_next", EXPERTS),
    "experts-left-out": ("qwen3_next", {}),
    "experts-ungated": ("nemotron_h", EXPERTS),
}
QUICK = ["rslora", "dora", "saved", "saved-tied", "experts", "experts-left-out"]


def logprobs(model, prompt, ids):
    found = model(input_ids=torch.tensor([[*prompt, *ids]])).logits[0, len(prompt) - 1 : -1]
    return found.log_softmax(-1)[range(len(ids)), list(ids)]


def gradient_of(peft_model, groups):
    tokens, loss = sum(len(reply.ids) for group in groups for reply in group.completions), 0
    for group in groups:
        rewards = np.array([score.total for score in group.scores])
        for reply, advantage in zip(group.completions, rewards - rewards.mean(), strict=True):
            loss = loss - advantage * logprobs(peft_model, group.task.prompt_ids, reply.ids).sum() / tokens
    loss.backward()
    named = peft_model.get_base_model().named_parameters()
    return {f"policy.{name}": parameter.grad for name, parameter in named if parameter.requires_grad}


def config_for(model, **given):
    return settings.load(None, {"model": model, "data": ["x"], "rewards": ["length"], **given})


def load(model, dtype=torch.float32, **given):
    return loading.load(locate(model, "model"), config_for(model, **given), torch.device("cpu"), dtype)


@pytest.mark.parametrize("case", sample_of(list(OPTIONS), *QUICK))
def test_learning_sampling_the_reference_and_exports_agree_with_peft(tiny, tmp_path, case):
    kind, options = OPTIONS[case]
    local = Local(tiny(kind), lora={"rank": 4, **options}, algorithm={"importance_cap": 0}).perturb()
    assert not local.warnings and "merged_weights" in local.features
    theirs = load_whole(exported(local, tmp_path / "adapter"), tiny(kind))
    for option in options.keys() & {"use_rslora", "use_dora"}:
        assert getattr(theirs.peft_config["default"], option)

    groups = uneven_groups()
    assert_same_gradient(local.teach(groups)[1], gradient_of(theirs, groups))

    prompt = [70, 80, 90, 100]
    for merge in (True, False):
        for reply in local.limit(merge=merge).sample([prompt], count=2)[0]:
            assert reply.logprobs == pytest.approx(logprobs(theirs, prompt, reply.ids).tolist(), abs=2e-4)

    policy = local.learner.policy
    policy.use_tree_attention(False)
    with policy.as_reference():
        assert_same_logits(policy.model, own_class(tiny(kind)).from_pretrained(tiny(kind)))
    assert_same_logits(policy.model, theirs)
    assert_same_logits(load(str(tmp_path / "adapter")).model, theirs)

    merging = Local(str(tmp_path / "adapter"), fast_path=False)
    merged = load_whole(exported(merging, tmp_path / "merged", merge=True), tiny(kind))
    assert_same_logits(merged, theirs)
    assert case != "saved-tied" or not merged.config.get_text_config().tie_word_embeddings


@pytest.mark.parametrize("case", sample_of(list(OPTIONS), "dora", "saved", "experts"))
def test_half_precision_passes_the_load_check_and_keeps_nearly_the_gradient(tiny, case):
    kind, options = OPTIONS[case]
    # With one expert for each token, a tie that rounding breaks the other way changes all of a layer's output.
    model = tiny(kind, num_experts_per_tok=2) if kind == "gpt_oss" else tiny(kind)
    gradients = []
    for dtype in ("bfloat16", "float32"):
        local = Local(model, lora={"rank": 4, **options}, dtype=dtype).perturb(0.02)
        assert not local.warnings and not any("looser" in notice for notice in local.loaded.notices)
        gradients.append(local.teach(uneven_groups())[1])
    assert_same_gradient(*gradients, tolerance=0.4)


@pytest.mark.parametrize("case", ["dora", "saved", "experts"])
def test_memory_is_planned_for_the_parameters_that_will_be_trained(tiny, tmp_path, case):
    kind, options = OPTIONS[case]
    real = load(tiny(kind), lora=options)
    real.adapter.save_pretrained(tmp_path)
    for model in (tiny(kind), str(tmp_path)):
        planned = loading.load(
            locate(model, "model"), config_for(model, lora=options), torch.device("meta"), real.dtype
        )
        assert {n: p.shape for n, p in planned.trained.items()} == {n: p.shape for n, p in real.trained.items()}


def test_a_new_dora_leaves_a_half_precision_model_as_it_was(tiny):
    policy = load(tiny(), torch.bfloat16, lora={"use_dora": True})
    with policy.autocast():
        adapted = logits(policy.model)
        with policy.as_reference():
            assert torch.equal(policy.model(IDS).logits, adapted)


def test_experts_are_merged_once_for_a_sampling_session(tiny, monkeypatch):
    local = Local(tiny("qwen3_moe"), lora={"rank": 4, **EXPERTS}).perturb().limit(merge=True)
    before = {name: parameter.clone() for name, parameter in local.learner.policy.model.named_parameters()}
    merges = []
    own = lora.ParamWrapper.get_delta_weight
    monkeypatch.setattr(lora.ParamWrapper, "get_delta_weight", lambda *given: merges.append(1) or own(*given))
    local.sample([[5, 6, 7]], eos=())
    assert len(merges) == 4  # two matrices in each of two layers
    torch.testing.assert_close(dict(local.learner.policy.model.named_parameters()), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("targets", "advice"),
    [([], '["all-linear", "experts"]'), (["down_proj"], '["down_proj", "experts"]'), (["q_proj"], None)],
)
def test_experts_are_left_out_unless_named_and_a_notice_says_so(tiny, targets, advice):
    local = Local(tiny("qwen3_next"), lora={"targets": targets}, fast_path=False)
    assert not any(".experts." in name or "out_proj" in name for name in local.learner.parameters)
    notices = [notice for notice in local.loaded.notices if "leaves out this model's experts" in notice]
    assert [notice.rpartition(" = ")[2] for notice in notices] == ([f"{advice}."] if advice else [])


@pytest.mark.parametrize(
    ("kind", "given", "message"),
    [
        ("qwen3_moe", {"lora": EXPERTS | {"use_dora": True}}, "no DoRA for fused experts"),
        ("qwen3_moe", {"lora": {"targets": ["down_proj"]}}, "It has: .*experts, experts.down_proj"),
        ("llama", {"lora": EXPERTS}, 'no linear layer "experts"'),
        ("llama", {"lora": {"modules_to_save": ["lm_haed"]}}, 'no module "lm_haed".*lm_head'),
        (
            "llama",
            {"lora": {"modules_to_save": ["embed_tokens"]}, "train_layers": 1},
            "or lies below",
        ),
        ("qwen3_5", {"lora": {"modules_to_save": ["merger"]}}, "or lies below"),
    ],
)
def test_what_cannot_work_is_refused(tiny, kind, given, message):
    with pytest.raises(headway.InputError, match=message):
        load(tiny(kind), **given)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("llama", {"use_dora": True}, "lora.use_dora"),
        ("llama", {"modules_to_save": ["lm_head"]}, "lora.modules_to_save"),
        ("qwen3_moe", EXPERTS, "fused experts of a qwen3_moe model"),
        ("gpt_oss", {"targets": ["experts.down_proj"]}, "both of the experts' matrices"),
    ],
)
def test_what_vllm_cannot_load_is_refused(tiny, kind, options, message):
    def check(kind, options):
        config = config_for(tiny(kind), sampler="vllm", lora=options)
        support.refuse_unsupported(config, locate(tiny(kind), "model"), on_gpus=False)

    with pytest.raises(headway.InputError, match=message):
        check(kind, options)
    check("gpt_oss", EXPERTS | {"use_rslora": True})
