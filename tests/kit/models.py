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
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


def tokenizer(template=TEMPLATE):
    pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, MERGES)]
    inner = Tokenizer(models.BPE({piece: number for number, piece in enumerate(pieces)}, MERGES))
    inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token=SPECIAL[0], pad_token=SPECIAL[0], chat_template=template
    )


def write(folder, kind="llama", *, head=transformers.AutoModelForCausalLM, template=TEMPLATE, seed=0, **changes):
    """Weights are large enough for attention to matter: a leak between replies must show."""
    ids = {"vocab_size": VOCABULARY, "eos_token_id": 0, "pad_token_id": 0, "bos_token_id": None}
    config = transformers.AutoConfig.for_model(kind, **ids | {"initializer_range": 0.2} | SHAPES[kind] | changes)
    torch.manual_seed(seed)
    head.from_config(config).save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return str(folder)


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
