"""A step beside TRL's for a hybrid and for pictures: `python -m bench.families [hybrid pictures]`."""

import argparse
import runpy
from pathlib import Path

import psutil
import torch
import transformers

from bench import measuring, workloads

VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
PICTURE_SETTINGS = {"images.processor.do_image_splitting": "false", "memory.merge": "false"}  # as in the example
# Qwen3.5's architecture, with three gated DeltaNet layers in four, at the size of SmolLM2-135M's layers.
HYBRID = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
    "tie_word_embeddings": True,
}


def write_hybrid(folder: Path) -> int:
    """Write a random hybrid with SmolLM2's tokenizer, and return its number of parameters."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(workloads.MODEL)
    ids = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    torch.manual_seed(0)
    model = transformers.Qwen3_5ForCausalLM(transformers.Qwen3_5TextConfig(**HYBRID, **ids))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return model.num_parameters()


def write_shapes(folder: Path) -> None:
    """Write more of the example's rows than the steps take, so that none meets a picture that is already encoded."""
    draw = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "shapes" / "draw.py"))
    draw["write"](folder, "shapes", 64)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["hybrid", "pictures"])
    parser.add_argument("--steps", type=int, default=4, help="the first is not timed")
    args = parser.parse_args()
    columns = ["model", "workload", "TRL, s", "headway, s (sample + score + learn)", "ratio", "GB, TRL", "GB, headway"]
    title = f"{psutil.cpu_count()} cores, {measuring.DTYPE}"
    with measuring.table(title, *columns, "tokens, TRL", "tokens, headway") as folder:
        for case in args.cases:
            if case == "hybrid":
                model, workload, settings = str(folder / "hybrid"), "long", {}
                name = f"a random hybrid of {write_hybrid(Path(model)) / 1e6:.0f}M"
            else:
                model, workload, settings = VISION_MODEL, "shapes", PICTURE_SETTINGS
                name = VISION_MODEL
                write_shapes(folder)
            ours = measuring.train(folder, workload, args.steps, model=model, **settings)
            trl = measuring.train_with_trl(folder, workload, args.steps, model=model)
            measuring.row(
                name,
                f"`{workload}`",
                f"{trl.result['seconds']:.1f}",
                ours.split,
                f"**{trl.result['seconds'] / ours.median('seconds'):.1f}×**",
                f"{trl.memory:.1f}",
                f"{ours.memory:.1f}",
                f"{trl.result['tokens']:.0f}",
                f"{ours.median('completion_tokens'):.0f}",
            )


if __name__ == "__main__":
    main()
