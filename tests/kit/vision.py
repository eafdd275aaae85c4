"""Tiny random models that read pictures, each saved as the hub has it: its own class, with its processor's files."""

import io
import json
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from kit import models

_TOWER = {"hidden_size": 16, "intermediate_size": 32}
_SIGLIP = _TOWER | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
_QWEN_TOWER = _TOWER | {"depth": 2, "num_heads": 2, "patch_size": 4, "out_hidden_size": 32}
_QWEN_PIXELS = {"patch_size": 4, "merge_size": 2, "size": {"shortest_edge": 8 * 8, "longest_edge": 32 * 32}}
_QWEN_TOKENS = {
    "image_token": "<|image_pad|>",
    "video_token": "<|video_pad|>",
    "vision_start_token": "<|vision_start|>",
    "vision_end_token": "<|vision_end|>",
}


def _three_axes(*section, **more):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(section), **more}}


@dataclass
class Family:
    text: dict
    tower: dict
    tokens: dict  # the tokenizer's names for special tokens
    placeholder: str  # what the chat template writes for a picture
    processor: dict
    image_processor: dict
    config: dict = field(default_factory=dict)
    ids: dict | None = None  # the config's names for those tokens' ids, if they are not `<name>_id`


def _qwen(text, tower, processor):
    return Family(
        text,
        _QWEN_TOWER | tower,
        _QWEN_TOKENS,
        "<|vision_start|><|image_pad|><|vision_end|>",
        {"processor_class": processor},
        _QWEN_PIXELS | {"image_processor_type": "Qwen2VLImageProcessor"},
    )


FAMILIES = {
    "idefics3": Family(  # the architecture of SmolVLM
        models.SHAPES["llama"] | {"model_type": "llama"},
        _SIGLIP,
        {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>", "global_token": "<global-img>"}
        | {"end_of_utterance_token": "<end_of_utterance>"}
        | {f"tile_{r}{c}_token": f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2)},
        "<image>",
        {"processor_class": "Idefics3Processor", "image_seq_len": 4},
        {
            "image_processor_type": "Idefics3ImageProcessor",
            "size": {"longest_edge": 32},
            "max_image_size": {"longest_edge": 16},
        },
        {"scale_factor": 2, "pad_token_id": 0},
        ids={"image_token_id": "image_token"},
    ),
    "qwen2_5_vl": _qwen(
        models.SHAPES["qwen2"] | _three_axes(2, 1, 1),
        {"window_size": 16, "fullatt_block_indexes": [1]},
        "Qwen2_5_VLProcessor",
    ),
    "qwen3_vl": _qwen(
        models.SHAPES["qwen3"] | _three_axes(4, 2, 2, mrope_interleaved=True),
        {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]},
        "Qwen3VLProcessor",
    ),
    "qwen3_5": _qwen(
        models.SHAPES["qwen3_5_text"] | _three_axes(2, 1, 1, mrope_interleaved=True, partial_rotary_factor=0.5),
        {"num_position_embeddings": 16},
        "Qwen3VLProcessor",
    ),
    "gemma3": Family(
        models.SHAPES["gemma3_text"],
        _SIGLIP,
        {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "<start_of_image>",
        {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 16, "width": 16}},
        {"mm_tokens_per_image": 16},
        ids={"image_token_index": "image_token", "boi_token_index": "boi_token", "eoi_token_index": "eoi_token"},
    ),
    "gemma4": Family(
        models.SHAPES["gemma4_text"] | {"use_bidirectional_attention": "vision"},
        _TOWER
        | {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 8}
        | {"patch_size": 2, "pooling_kernel_size": 2, "position_embedding_size": 128},
        {"image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>", "video_token": "<|video|>"}
        | {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"},
        "<|image|>",
        {"processor_class": "Gemma4Processor"},
        {
            "image_processor_type": "Gemma4ImageProcessor",
            "patch_size": 2,
            "pooling_kernel_size": 2,
            "max_soft_tokens": 70,
        },
        ids={f"{name}_token_id": f"{name}_token" for name in ("image", "boi", "eoi", "video", "audio")},
    ),
    "mistral3": Family(
        models.SHAPES["mistral"] | {"model_type": "mistral", "head_dim": 8, "sliding_window": None},
        _SIGLIP | {"model_type": "pixtral", "head_dim": 8, "image_size": 32},
        {"image_token": "[IMG]", "image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
        "[IMG]",
        {"processor_class": "PixtralProcessor", "patch_size": 4, "spatial_merge_size": 2},
        {"image_processor_type": "PixtralImageProcessor", "size": {"longest_edge": 32}, "patch_size": 4},
        ids={"image_token_index": "image_token"},
    ),
}


def template(placeholder):
    return (
        "{% for m in messages %}<|start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + placeholder + "{% else %}{{ part.text }}"
        "{% endif %}{% endfor %}{% endif %}<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


def write(folder, kind, *, seed=0, **text_changes):
    family = FAMILIES[kind]
    words = models.tokenizer(template(family.placeholder), extra_special_tokens=family.tokens)
    ids = family.ids or {f"{name}_id": name for name in family.tokens}
    large = {"initializer_range": 0.2}
    text = models.IDS | large | family.text | {"vocab_size": len(words)} | text_changes
    if "vocab_size_per_layer_input" in text:
        text["vocab_size_per_layer_input"] = len(words)
    config = transformers.AutoConfig.for_model(
        kind,
        text_config=text,
        vision_config=large | family.tower,
        **{field: words.convert_tokens_to_ids(family.tokens[name]) for field, name in ids.items()},
        **family.config,
    )
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, parameter in model.named_parameters():
        if "projector" in name and parameter.ndim == 2:  # Gemma 3's starts at 0, which would hide the picture
            parameter.data.normal_(std=0.5)
    models.slow_to_forget(model).save_pretrained(folder)
    words.save_pretrained(folder)
    pixels = family.image_processor | {"processor_class": family.processor["processor_class"]}
    (Path(folder) / "preprocessor_config.json").write_text(json.dumps(pixels))
    (Path(folder) / "processor_config.json").write_text(json.dumps(family.processor))
    return str(folder)


def png(seed, width=24, height=16):
    """Return a file of random pixels."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
