"""Time TRL's SFTTrainer for `bench.supervised`: `python -m bench.trl_supervised DATA STEPS MICRO_BATCH`."""

import itertools
import json
import statistics
import sys
import tempfile

from datasets import load_dataset
from peft import LoraConfig
from trl import SFTConfig, SFTTrainer

from bench.measuring import DTYPE
from bench.supervised import ROWS_A_STEP
from bench.trl_baseline import Clock, keep_freed_memory
from bench.workloads import MODEL


def main(data: str, steps: int, micro: int) -> None:
    keep_freed_memory()
    clock = Clock()
    with tempfile.TemporaryDirectory() as out:
        trainer = SFTTrainer(
            model=MODEL,
            train_dataset=load_dataset("json", data_files=data)["train"],
            peft_config=LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"),
            callbacks=[clock],
            args=SFTConfig(
                out,
                use_cpu=True,
                bf16=DTYPE == "bfloat16",
                model_init_kwargs={"dtype": DTYPE},
                gradient_checkpointing=False,
                per_device_train_batch_size=micro,
                gradient_accumulation_steps=ROWS_A_STEP // micro,
                train_sampling_strategy="sequential",
                learning_rate=1e-4,
                lr_scheduler_type="constant",
                max_steps=steps,
                logging_steps=1,
                save_strategy="no",
                report_to="none",
            ),
        )
        trainer.train()
    seconds = statistics.median(b - a for a, b in itertools.pairwise(clock.marks))
    print(json.dumps({"seconds": seconds, "loss": trainer.state.log_history[0]["loss"]}))


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
