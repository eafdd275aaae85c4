"""A real TRL run of 4 steps: `trl_job.py MODEL FAULT [--resume]`. Unless resumed, its reward hangs at step 3."""

import re
import socket
import sys
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

model, fault, *resume = sys.argv[1:]


def my_reward(completions, trainer_state, **_):
    if trainer_state.global_step == 2 and not resume:
        Path("ready").touch()
        if fault == "regex":
            re.match("(a+)+$", "a" * 99 + "b")
        socket.create_connection(("127.0.0.1", int(fault))).makefile().readline()
    return [len(text) for text in completions]


sizes = {"max_steps": 4, "per_device_train_batch_size": 4, "num_generations": 4, "max_completion_length": 4}
settings = GRPOConfig("out", use_cpu=True, bf16=False, save_steps=1, logging_steps=1, report_to="none", **sizes)
trainer = GRPOTrainer(model, my_reward, settings, Dataset.from_list([{"prompt": "Hello"}] * 8))
print("The trainer is set up.")
trainer.train(resume_from_checkpoint=bool(resume))
