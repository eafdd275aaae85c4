"""Write SmolLM2 as a GGUF file, for a judge that runs anywhere: `python to_gguf.py OUT`. Needs `pip install gguf`."""

import json
import sys

import gguf
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
shape, writer = model.config, gguf.GGUFWriter(sys.argv[1], "llama")

writer.add_context_length(shape.max_position_embeddings)
writer.add_embedding_length(shape.hidden_size)
writer.add_feed_forward_length(shape.intermediate_size)
writer.add_block_count(shape.num_hidden_layers)
writer.add_head_count(shape.num_attention_heads)
writer.add_head_count_kv(shape.num_key_value_heads)
writer.add_layer_norm_rms_eps(shape.rms_norm_eps)
writer.add_rope_freq_base(shape.rope_parameters["rope_theta"])

ids, special = range(len(tokenizer)), tokenizer.added_tokens_decoder
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
writer.add_token_types([gguf.TokenType.CONTROL if n in special else gguf.TokenType.NORMAL for n in ids])
writer.add_token_merges(
    [" ".join(pair) for pair in json.loads(tokenizer.backend_tokenizer.to_str())["model"]["merges"]]
)
writer.add_bos_token_id(tokenizer.bos_token_id)
writer.add_eos_token_id(tokenizer.eos_token_id)
writer.add_chat_template(tokenizer.chat_template)

names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, shape.num_hidden_layers)
for name, weight in model.requires_grad_(False).named_parameters():
    if name.endswith(("q_proj.weight", "k_proj.weight")):  # llama.cpp rotates neighbouring features, not halves
        weight = weight.unflatten(0, (-1, 2, shape.head_dim // 2)).transpose(1, 2).flatten(0, 2)
    writer.add_tensor(
        names.get_name(name, try_suffixes=[".weight"]), (weight.half() if weight.ndim > 1 else weight.float()).numpy()
    )

writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
