"""A model that cannot be trained ends the command at once, with the reason."""

import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers

from headway.learner import startup
from kit import models
from kit.adapters import tensors_in
from kit.local import Local
from kit.runs import sample_of


@pytest.mark.parametrize("learners", sample_of([1, 2], 1))
def test_a_forward_that_raises_is_not_retried(project, tiny, learners):
    model = tiny(num_key_value_heads=3)  # which do not divide its four heads
    command = project.run(code=2, model=model, cluster={"learners": learners})
    assert "running it for the first time" in command.output and "raised RuntimeError" in command.output
    assert not project.incidents


@pytest.mark.slow
@pytest.mark.parametrize("learners", [1, 2])
@pytest.mark.parametrize("place", ["headway.models.loading:load", "headway.learner.assembly:planner_for"])
def test_an_error_in_starting_up_is_not_retried(project, place, learners):
    fault = {"at": place, "do": "raise KeyError('head_dim')", "times": 99}
    command = project.run(code=2, faults=[fault], cluster={"learners": learners})
    assert "KeyError: 'head_dim'" in command.output and "cannot be used with these settings" in command.output
    assert len(command.fired()) <= learners and not project.incidents


@pytest.mark.parametrize(
    ("error", "outcome"),
    [
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), RuntimeError),
        (RuntimeError("Connection closed by peer"), RuntimeError),
        (torch.distributed.DistBackendError("watchdog"), RuntimeError),
        (MemoryError(), "memory"),
        (RuntimeError("CUDA error: device-side assert triggered"), "input"),
    ],
)
def test_a_fault_of_the_machine_is_not_blamed_on_the_model(tiny, monkeypatch, error, outcome):
    local = Local(tiny(), fast_path=False)

    def fail(*_):
        raise error

    monkeypatch.setattr(startup.Startup, "begin_check", fail)
    if isinstance(outcome, str):
        assert local.host.answer(local.requests[0]).cause == outcome
    else:
        with pytest.raises(outcome):
            local.host.answer(local.requests[0])


def test_an_encoder_decoder_is_refused(project, tmp_path):
    sizes = {"d_model": 16, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(vocab_size=models.VOCABULARY, **sizes))
    model.save_pretrained(tmp_path / "t5")
    models.tokenizer().save_pretrained(tmp_path / "t5")
    assert "is an encoder-decoder model" in project.here(code=2, model=str(tmp_path / "t5"))


def test_a_quantized_checkpoint_trains_only_with_lora(project, tiny, tmp_path):
    pytest.importorskip("bitsandbytes")
    Local(tiny(), quantize="4bit", fast_path=False)  # which imports bitsandbytes with no kernel from the hub
    quantization = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny(), quantization_config=quantization)
    model.save_pretrained(tmp_path / "nf4")
    models.tokenizer().save_pretrained(tmp_path / "nf4")
    output = project.here(code=2, model=str(tmp_path / "nf4"), lora={"rank": 0})
    assert "is a quantized checkpoint" in output and "Set lora.rank above 0" in output
    project.here(lora={"rank": 4, "use_dora": True}, steps=1)
    assert project.metrics[-1]["grad_norm"] > 0


def test_a_checkpoint_without_its_tower_loads_as_the_language_model(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny("qwen3_5"), tmp_path / "stripped"))
    kept = {name: tensor for name, tensor in tensors_in(folder).items() if "visual" not in name}
    safetensors.torch.save_file(kept, folder / "model.safetensors")
    assert type(Local(str(folder), fast_path=False).learner.policy.model) is transformers.Qwen3_5ForCausalLM
