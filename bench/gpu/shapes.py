"""Models with random weights, in the shapes of real ones."""

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

_QWEN = {"vocab_size": 151_936, "max_position_embeddings": 32_768}


def _layers(count: int, width: int, inner: int, heads: int, key_heads: int) -> dict:
    return {
        "num_hidden_layers": count,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
    }


SHAPES = {
    "Qwen2.5-1.5B": {"model_type": "qwen2", "tie_word_embeddings": True} | _QWEN | _layers(28, 1536, 8960, 12, 2),
    "Qwen3-8B": {"model_type": "qwen3", "head_dim": 128} | _QWEN | _layers(36, 4096, 12_288, 32, 8),
    "tiny": {"model_type": "qwen3", "head_dim": 32, "vocab_size": 2048} | _layers(4, 128, 384, 4, 2),
    "tiny hybrid": {"model_type": "qwen3_5_text", "head_dim": 32, "vocab_size": 2048}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64}
    | _layers(4, 128, 384, 4, 2),
    "tiny Mamba2": {"model_type": "nemotron_h", "hybrid_override_pattern": "M-M*", "head_dim": 32, "vocab_size": 2048}
    | {"mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 64, "chunk_size": 64}
    | {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "num_key_value_heads": 2},
}


def config(name: str) -> transformers.PreTrainedConfig:
    return transformers.AutoConfig.for_model(**SHAPES[name], eos_token_id=0, pad_token_id=0, bos_token_id=None)


def write(name: str, folder: str) -> str:
    """Write the model in bfloat16, with a tokenizer whose words are the token ids."""
    shape = config(name)
    torch.manual_seed(0)
    with torch.device("cpu" if name.startswith("tiny") else "cuda"):  # a CPU takes minutes to draw billions of numbers
        transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
    words = Tokenizer(models.WordLevel({"<end>": 0} | {str(n): n for n in range(1, shape.vocab_size)}, unk_token="1"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>", pad_token="<end>")
    tokenizer.save_pretrained(folder)
    return folder
