"""The keywords of `train` and `start`: their types, and the objects of a TRL script."""

import inspect
import json
import os
import re
import subprocess
import sys
import typing
from pathlib import Path

import peft
import pytest
import transformers

import headway
from headway.api import trl_objects
from headway.api.keywords import Keywords
from headway.config import settings as schema
from headway.config.config import Config

ROOT = Path(__file__).parents[2]


def parts(annotation):
    """Return the classes and literal values that an annotation is made of."""
    return {annotation}.union(*(parts(inner) for inner in typing.get_args(annotation) if not isinstance(inner, list)))


def test_the_typed_keywords_are_the_settings():
    hints = typing.get_type_hints(Keywords)
    assert hints.keys() == Config.model_fields.keys()
    for name, info in Config.model_fields.items():
        if table := schema.table_of(info):
            assert table in parts(hints[name]), name
        wanted = {part for part in parts(info.annotation) if isinstance(part, str) or part in (int, float, bool)}
        assert wanted <= parts(hints[name]), name
        assert (type(None) in parts(hints[name])) == (info.default is None), name
    assert hints.keys() <= inspect.signature(headway.train).parameters.keys()
    assert inspect.signature(headway.start).parameters == inspect.signature(headway.train).parameters


@pytest.mark.slow
def test_mypy_passes_the_manuals_calls_and_catches_a_misspelt_keyword(tmp_path):
    pages = [(ROOT / page).read_text() for page in ("README.md", "docs/python.md", "docs/from-trl.md")]
    blocks = [block for page in pages for block in re.findall(r"```python\n(.*?)```", page, re.S)]
    scripts = [block for block in blocks if re.search(r"headway\.(train|start)\(", block)]
    assert len(scripts) >= 5
    for number, source in enumerate(scripts):
        (tmp_path / f"manual_{number}.py").write_text(f"import headway\n{source}")
    (tmp_path / "wrong.py").write_text(
        "import headway\nheadway.train(group_sise=4)\nheadway.start(stepz=4)\nheadway.train(steps='4')\n"
    )
    command = [sys.executable, "-m", "mypy", "--config-file", ROOT / "pyproject.toml", "--allow-untyped-defs"]
    command += [
        "--allow-untyped-calls",
        "--follow-imports=silent",
        f"--cache-dir={tmp_path}/cache",
        *tmp_path.glob("*.py"),
    ]
    environment = os.environ | {"MYPYPATH": str(ROOT / "src")}
    output = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=600).stdout
    assert re.findall(r"(\w+\.py:\d+): error", output) == ["wrong.py:2", "wrong.py:3", "wrong.py:4"], output
    assert 'did you mean "group_size"' in output


def test_a_lora_config_gives_the_adapter_that_peft_would_make(here, capsys):
    given = peft.LoraConfig(r=4, target_modules=["v_proj", "q_proj"], use_rslora=True, lora_dropout=0.05)
    run = headway.train("run.toml", steps=1, lora=given)
    assert "lora_dropout has no effect" in capsys.readouterr().out
    saved = json.loads((run.final / "adapter_config.json").read_text())
    assert (saved["r"], saved["lora_alpha"], saved["use_rslora"]) == (4, 8, True)

    def shapes(model):
        return {name: weight.shape for name, weight in model.named_parameters() if "lora_" in name}

    def base():
        return transformers.AutoModelForCausalLM.from_pretrained(here.settings["model"])

    assert shapes(peft.PeftModel.from_pretrained(base(), run.final)) == shapes(peft.get_peft_model(base(), given))
    read_back = peft.LoraConfig.from_pretrained(run.final)
    assert trl_objects.as_settings({"lora": read_back})[0]["lora"]["rank"] == 4


def test_every_setting_of_lora_is_taken_from_a_lora_config():
    given = peft.LoraConfig(
        target_modules="all-linear", target_parameters=["experts.down_proj"], modules_to_save=["lm_head"], use_dora=True
    )
    settings, warnings = trl_objects.as_settings({"lora": given})
    assert settings["lora"].keys() == headway.Lora.model_fields.keys() and not warnings
    assert headway.Lora(**settings["lora"]) == headway.Lora(
        rank=8, alpha=8, targets=["all-linear", "experts.down_proj"], modules_to_save=["lm_head"], use_dora=True
    )
    assert "no target_modules" in trl_objects.as_settings({"lora": peft.LoraConfig()})[1][0]


def test_what_cannot_be_taken_is_refused_in_one_line_that_says_what_to_do(here, tmp_path):
    folder = here.settings["model"]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), peft.LoraConfig())
    refused = [
        ({"model": model}, rf'^model is a LlamaForCausalLM .*save_pretrained.*not changed it, give "{folder}"'),
        ({"model": adapted}, r'^model is a PeftModel .*give "folder"\.$'),
        ({"tokenizer": tokenizer}, r"^tokenizer is a .*save_pretrained"),
        ({"critic": {"model": model}}, r"^critic\.model is a Llama"),
        ({"rewards": [len, model]}, r"^rewards is a Llama"),
        ({"args": transformers.TrainingArguments(tmp_path, use_cpu=True)}, "^args is a TrainingArguments.*keywords"),
        ({"peft_config": peft.LoraConfig()}, 'Did you mean "lora"'),
        ({"processing_class": tokenizer}, 'Did you mean "tokenizer"'),
        ({"lora": peft.LoraConfig(bias="all", rank_pattern={"q_proj": 2})}, "LoraConfig's bias, rank_pattern"),
        ({"lora": peft.LoraConfig(init_lora_weights="pissa")}, "init_lora_weights"),
        ({"lora": peft.LoraConfig(layers_to_transform=[1])}, "layers_to_transform.*train_layers"),
        ({"lora": peft.LoraConfig(target_modules=".*proj")}, "regular expression"),
        ({"lora": peft.LoraConfig(task_type="SEQ_CLS")}, "CAUSAL_LM"),
        ({"lora": peft.AdaLoraConfig(total_step=9)}, "AdaLoraConfig, but headway trains only LoRA"),
        ({"lora": peft.IA3Config()}, "IA3Config, but"),
    ]
    for keywords, message in refused:
        with pytest.raises(headway.InputError, match=message) as raised:
            headway.train("run.toml", **keywords)
        assert "\n" not in str(raised.value)


def test_the_caller_imports_neither_peft_nor_torch():
    source = "import sys, headway; headway.start; print({'peft', 'torch', 'transformers'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", source], text=True, timeout=240) == "set()\n"
