"""`final/`, exports and the weights for vLLM keep the checkpoint's own class, names and processor."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers

from headway import protocol
from kit import families, vision
from kit.adapters import assert_same_logits, exported, load_whole, logits, tensors_in, write_adapter
from kit.local import Local
from kit.runs import sample_of

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
RECIPES = {
    "weights": ("qwen3_5", {"lora": {"rank": 0}}),
    "renamed-weights": ("gemma3", {"lora": {"rank": 0}}),
    "saved": ("qwen3_5", {"lora": {"modules_to_save": ["lm_head"], "use_dora": True}, "kl": {"coef": 0.1}}),
    "experts": ("qwen3_moe", {"lora": {"targets": ["all-linear", "experts"]}, "kl": {"coef": 0.1}}),
    "tower": ("gemma3", {}),
}


def assert_has_processor(result, base):
    for name in PROCESSOR_FILES:
        assert Path(result, name).read_bytes() == Path(base, name).read_bytes()


@pytest.mark.parametrize("kind", sample_of(list(vision.FAMILIES), "qwen3_5", "gemma3", "qwen2_5_vl"))
def test_whole_models_keep_the_checkpoints_names(tiny, tmp_path, kind):
    base = tiny(kind)
    local = Local(base, lora={"rank": 0}, fast_path=False).perturb()
    local.answer(protocol.PublishWeights(tmp_path / "published"))
    result = exported(local, tmp_path / "result")
    for folder in (tmp_path / "published", result):
        assert tensors_in(folder).keys() == tensors_in(base).keys()
        assert_same_logits(load_whole(folder, base), local.learner.policy.model)
    assert_has_processor(result, base)


def test_a_result_records_its_dtype_for_every_part(tiny, tmp_path):
    local = Local(tiny("qwen3_5"), lora={"rank": 0}, fast_path=False)
    result = exported(local, tmp_path / "result", dtype="bfloat16")
    assert {parameter.dtype for parameter in load_whole(result, tiny("qwen3_5")).parameters()} == {torch.bfloat16}


def test_what_picks_the_experts_stays_in_float32(tiny, tmp_path):
    local = Local(tiny("nemotron_h"), lora={"rank": 0}, dtype="bfloat16", fast_path=False)
    bias = torch.tensor([8.01, 8.02, 8.03, 8.0])
    local.learner.policy.model.model.layers[1].mixer.gate.e_score_correction_bias.copy_(bias)
    local.answer(protocol.PublishWeights(tmp_path / "published"))
    for folder in (tmp_path / "published", exported(local, tmp_path / "result", dtype="bfloat16")):
        stored = tensors_in(folder)
        assert [x.tolist() for name, x in stored.items() if "e_score" in name] == [bias.tolist()]
        assert stored["lm_head.weight"].dtype == torch.bfloat16


def test_an_adapters_own_processor_prepares_the_pictures(tiny, tmp_path):
    write_adapter(tmp_path, tiny("qwen3_5"), target_modules=["q_proj"])
    pixels = json.loads(Path(tiny("qwen3_5"), "preprocessor_config.json").read_text())
    small = pixels | {"size": {"shortest_edge": 64, "longest_edge": 64}}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(small))
    local = Local(str(tmp_path), pictures=True, fast_path=False)
    assert len(families.encode(local, "{}", 0)[0]) == 1  # the base's would give 6


def test_the_processors_options_are_saved_with_the_result(tiny, tmp_path):
    options = {"do_image_splitting": False, "image_seq_len": 2}
    result = exported(Local(tiny("idefics3"), fast_path=False, images={"processor": options}), tmp_path / "result")
    processor = transformers.AutoProcessor.from_pretrained(result)
    assert (processor.image_processor.do_image_splitting, processor.image_seq_len) == (False, 2)


@pytest.mark.parametrize("target", ["embed_tokens", "lm_head"])
def test_merging_lora_on_one_of_two_tied_matrices_leaves_the_other(tiny, tmp_path, target):
    base = tiny("llama", tie_word_embeddings=True)
    write_adapter(tmp_path / "sft", base, target_modules=["q_proj", target])
    assert Local(str(tmp_path / "sft")).warnings == []
    trained, merged = (Local(str(tmp_path / "sft"), fast_path=False).perturb() for _ in range(2))
    result = exported(merged, tmp_path / "result", merge=True)
    assert_same_logits(load_whole(result, base), trained.learner.policy.model)


def test_a_template_that_only_the_processor_has_reaches_the_tokenizer_too(tiny, tmp_path):
    base = Path(shutil.copytree(tiny("idefics3"), tmp_path / "base"))
    template = (base / "chat_template.jinja").read_text()
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    result = exported(Local(str(base), fast_path=False), tmp_path / "result")
    assert transformers.AutoTokenizer.from_pretrained(result).chat_template == template
    assert transformers.Idefics3Processor.get_processor_dict(result)[0]["chat_template"] == template
    assert_has_processor(result, base)


def test_an_adapters_own_processor_wins_and_having_none_is_told(tiny, tmp_path):
    base = Path(shutil.copytree(tiny("qwen3_5"), tmp_path / "base"))
    write_adapter(tmp_path / "sft", str(base), target_modules=["q_proj"])
    for name in PROCESSOR_FILES:
        (tmp_path / "sft" / name).write_text((base / name).read_text() + "\n")
    result = exported(Local(str(tmp_path / "sft"), fast_path=False), tmp_path / "result", merge=True)
    assert_has_processor(result, tmp_path / "sft")
    for name in PROCESSOR_FILES:
        (base / name).unlink()
    assert any("No processor's files" in notice for notice in Local(str(base), fast_path=False).loaded.notices)


@pytest.mark.slow
def test_several_learners_write_a_models_own_code_too(project, tiny):
    base = Path(shutil.copytree(tiny(), project.folder / "base"))
    (base / "own.py").write_text("from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n")
    config = json.loads((base / "config.json").read_text()) | {"auto_map": {"AutoModelForCausalLM": "own.Own"}}
    (base / "config.json").write_text(json.dumps(config))
    settings = {"model": str(base), "trust_remote_code": True, "lora": {"rank": 0}, "steps": 1}
    project.run(cluster={"learners": 2}, env={"HF_MODULES_CACHE": str(project.folder / "modules")}, **settings)
    assert (project.out / "final/own.py").read_text() == (base / "own.py").read_text()
    assert json.loads((project.out / "final/config.json").read_text())["auto_map"] == config["auto_map"]


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["weights", "saved", "experts"])
def test_sharded_learners_train_them_in_half_precision(project, tiny, recipe):
    kind, settings = RECIPES[recipe]
    command = project.run(
        model=tiny(kind), dtype="bfloat16", cluster={"learners": 2, "shard": True}, steps=2, **settings
    )
    assert "is off, because" not in command.output
    assert all(line["grad_norm"] > 0 and line["sampler_gap"] < 0.1 for line in project.metrics)
    load_whole(project.out / "final", tiny(kind))


@pytest.mark.parametrize(
    ("recipe", "shard"), sample_of([(recipe, shard) for recipe in RECIPES for shard in (True, False)], ("saved", True))
)
def test_several_learners_write_the_result_that_one_does(project, tiny, recipe, shard):
    kind, settings = RECIPES[recipe]
    base = model = tiny(kind)
    if recipe == "tower":
        model = str(project.folder / "sft")
        write_adapter(model, base, target_modules="all-linear")
    # Adam's first steps follow the sign of the gradient, which would blow rounding up unless ε is large.
    project.here(model=model, out="alone", steps=2, optimizer={"lr": 1e-2, "eps": 1e-3}, **settings)
    project.run(out="run", cluster={"learners": 2, "shard": shard})
    project.here("export", "run", "exported")
    folders = [project.folder / name for name in ("alone/final", "run/final", "exported")]
    expected, *others = (logits(load_whole(folder, base)) for folder in folders)
    learned = (expected - logits(load_whole(model, base))).norm()
    for found in others:
        assert (found - expected).norm() < 0.01 * learned
    for folder in folders:
        assert tensors_in(folder).keys() == tensors_in(folders[0]).keys()
        if kind in vision.FAMILIES:
            assert_has_processor(folder, base)
