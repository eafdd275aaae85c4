"""Adapters made by PEFT itself, and models run with none of our code."""

import json
from pathlib import Path

import peft
import safetensors.torch
import torch
import transformers

from headway import protocol

IDS = torch.tensor([[5, 60, 7, 200, 31, 9, 120, 44]])


def own_class(folder):
    """Return the class that a checkpoint names, which is the one that TRL and vLLM load."""
    [name] = json.loads(Path(folder, "config.json").read_text())["architectures"]
    return getattr(transformers, name)


def write_adapter(folder, base, kind=None, **options):
    """Save an adapter whose every weight matters, and return the PeftModel."""
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 8, "task_type": "CAUSAL_LM"} | options)
    model = peft.get_peft_model((kind or own_class(base)).from_pretrained(base), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def load_whole(folder, base):
    """Load a result with PEFT or transformers, and fail if any weight is missing or left over."""
    if Path(folder, "adapter_config.json").exists():
        model = peft.PeftModel.from_pretrained(own_class(base).from_pretrained(base), folder, is_trainable=True)
        report = model.load_adapter(folder, "default", is_trainable=True)
        assert not report.missing_keys and not report.unexpected_keys
        return model.eval()
    assert own_class(folder) is own_class(base)
    model, report = own_class(folder).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


def assert_same_logits(a, b):
    torch.testing.assert_close(logits(a), logits(b), atol=2e-4, rtol=1e-4)


def tensors_in(folder):
    files = Path(folder).glob("*.safetensors")
    return {name: x for path in files for name, x in safetensors.torch.load_file(path).items()}


def exported(local, folder, **options):
    folder.mkdir()
    local.answer(protocol.Export(folder, **options))
    return folder
