"""Tiny random models with a byte-level tokenizer, so that no test needs the network."""

import json

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<|end|>", "<|start|>", "<|other_end|>"]
MERGES = [("a", "b"), ("t", "h"), ("th", "e")]
VOCABULARY = len(SPECIAL) + 256 + len(MERGES)
TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SHAPE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
}
_HYBRID = _SHAPE | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 16,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_WINDOWS = {"head_dim": 8, "sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
IDS = {"vocab_size": VOCABULARY, "eos_token_id": 0, "pad_token_id": 0, "bos_token_id": None}
SHAPES = {
    "llama": _SHAPE,
    "qwen2": _SHAPE,
    "qwen3": _SHAPE | {"head_dim": 16},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 256, "resid_pdrop": 0.5, "attn_pdrop": 0.5},
    "gemma2": _SHAPE
    | {"head_dim": 8, "sliding_window": 6, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "mistral": _SHAPE | {"sliding_window": 5},
    "mixtral": _SHAPE | {"num_local_experts": 3},
    "gpt_oss": _SHAPE | {"head_dim": 8, "num_local_experts": 2, "num_experts_per_tok": 1, "sliding_window": 6},
    "qwen3_moe": _SHAPE | _EXPERTS | {"head_dim": 16},
    "gemma3_text": _SHAPE | _WINDOWS,
    "gemma4_text": _SHAPE
    | _WINDOWS
    | {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "global_head_dim": 16,
        "hidden_size_per_layer_input": 8,
        "vocab_size_per_layer_input": VOCABULARY,
        "final_logit_softcapping": 30.0,
    },
    "qwen3_5_text": _HYBRID,
    "qwen3_next": _HYBRID | _EXPERTS | {"shared_expert_intermediate_size": 16},
    "lfm2": _SHAPE
    | {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    "nemotron_h": {name: size for name, size in _SHAPE.items() if name != "num_hidden_layers"}
    | {"hybrid_override_pattern": "ME*M-", "head_dim": 8, "n_routed_experts": 4}
    | {"moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 8, "chunk_size": 16},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def tokenizer(template=TEMPLATE, **options):
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    inner = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, MERGES))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=SPECIAL[0], pad_token=SPECIAL[0], chat_template=template, **options
    )


def write(folder, kind="llama", *, head=transformers.AutoModelForCausalLM, template=TEMPLATE, seed=0, **changes):
    """Weights are large enough for attention to matter: a leak between replies must show."""
    config = transformers.AutoConfig.for_model(kind, **IDS | {"initializer_range": 0.2} | SHAPES[kind] | changes)
    torch.manual_seed(seed)
    slow_to_forget(head.from_config(config)).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


def slow_to_forget(model):
    """A new hybrid's state fades within a token or two, which would hide a state that was lost or leaked."""
    if model.config.model_type != "mamba":
        for name, parameter in model.named_parameters():
            if name.endswith("A_log"):
                parameter.data.uniform_(-5, -2)
    return model


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


def write_caller(folder, *calls, eager=False):
    """A random model that often calls tools: each whole call is one token, and likely, as are EOS and two letters.

    An `eager` one answers every turn with one call.
    """
    words = tokenizer()
    words.add_tokens(list(calls))
    model = transformers.AutoModelForCausalLM.from_pretrained(write(folder, vocab_size=len(words)))
    with torch.no_grad():  # the first feature is made constant, so that its weights act as biases
        model.model.embed_tokens.weight[:, 0], model.lm_head.weight[:, 0] = 20, 0
        model.lm_head.weight[words.convert_tokens_to_ids([*calls, "x", "y"]), 0] = 1.8
        model.lm_head.weight[0, 0] = 1.9
        if eager:  # the second feature marks a call, after which comes EOS
            called = words.convert_tokens_to_ids(list(calls))
            model.model.embed_tokens.weight[:, 1], model.lm_head.weight[:, 1] = 0, 0
            model.model.embed_tokens.weight[called, 1], model.lm_head.weight[0, 1] = 20, 9
            model.lm_head.weight[called, 0] = 4
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)
