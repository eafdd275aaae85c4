"""Measure one contender, in a process of its own: `python -m bench.gpu.contenders NAME JOB`. The last line is JSON.

Replies always run to their limit, so all do the same work. Each imports only what it needs, since vLLM may be in an
environment without headway.
"""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch


@dataclass(frozen=True)
class Job:
    shape: str
    folder: str
    prompts: int
    group: int
    prompt_tokens: int
    new_tokens: int

    def prompt_ids(self) -> list[list[int]]:
        chance = random.Random(0)
        return [[chance.randrange(2, 2000) for _ in range(self.prompt_tokens)] for _ in range(self.prompts)]

    @property
    def sampled_tokens(self) -> int:
        return self.prompts * self.group * self.new_tokens


def timed(work: Callable[[], object]) -> tuple[float, object]:
    torch.cuda.synchronize()
    began = time.perf_counter()
    result = work()
    torch.cuda.synchronize()
    return time.perf_counter() - began, result


def write_model(job: Job) -> dict:
    from bench.gpu import shapes

    shapes.write(job.shape, job.folder)
    return {}


def machine(job: Job) -> dict:
    """Measure the rate of a large copy, counting bytes read and written, and that of a large bfloat16 product."""
    side = 256 if job.shape == "tiny" else 8192
    a, b = torch.ones(2, side, side, dtype=torch.bfloat16, device="cuda").normal_()
    source, target = torch.zeros(2, 16 * side * side, dtype=torch.uint8, device="cuda")
    return {
        "gpu": torch.cuda.get_device_properties(0).name,
        "bytes_per_second": 2 * source.nbytes / min(timed(lambda: target.copy_(source))[0] for _ in range(10)),
        "flops": 2 * side**3 / min(timed(lambda: a @ b.T)[0] for _ in range(10)),
    }


def headway(job: Job, *, fast_path: bool = True) -> dict:
    """Drive a real learner, load check included, as the controller would."""
    import numpy as np

    from headway import protocol
    from headway.config import settings
    from headway.learner import packing
    from headway.learner.worker import LearnerWorker
    from headway.model_ref import ModelRefs, locate
    from headway.types import TrainingSample

    def ask(request: protocol.Request):
        if isinstance(answer := host.answer(request), protocol.Refusal):
            raise RuntimeError(answer.stack)
        return answer

    given = {"model": job.folder, "data": ["x"], "rewards": ["length"], "device": "cuda", "fast_path": fast_path}
    given |= {"prompts_per_step": job.prompts, "group_size": job.group, "sampling": {"max_new_tokens": job.new_tokens}}
    host, config, source = LearnerWorker(), settings.load(None, given), locate(job.folder, "model")
    sources = ModelRefs(policy=source, tokenizer=source)
    untried = ask(protocol.Load(config=config, sources=sources, prompt_tokens=job.prompt_tokens, search_path=[]))
    verdicts = [ask(protocol.TryFeature(name)) for name in untried.features if name not in untried.unwanted]
    loaded = ask(protocol.Prepare())
    prompts = [np.array(ids, np.int32) for ids in job.prompt_ids()]

    def sample(tokens: int) -> list:
        generations = [
            protocol.GenerationRequest(prompt_ids=ids, seed=seed, max_new_tokens=tokens)
            for ids in prompts
            for seed in range(job.group)
        ]
        sampling = config.sampling.model_copy(update={"max_new_tokens": tokens})
        done = ask(
            protocol.Sample(generations=generations, sampling=sampling, eos_ids=frozenset(), limits=loaded.limits)
        )
        return [done[start : start + job.group] for start in range(0, len(done), job.group)]

    def learn(groups: list) -> None:
        items = [
            TrainingSample(
                group=number,
                prompt_ids=prompts[number],
                ids=reply.ids,
                loss_mask=reply.sampled,
                sampler_logprobs=reply.logprobs,
                advantages=np.full(len(reply.ids), (-1.0) ** place),
                weight=1 / job.sampled_tokens,
            )
            for number, replies in enumerate(groups)
            for place, reply in enumerate(replies)
        ]
        batches = packing.pack(items, loaded.limits.micro_batch_tokens, shared=loaded.shared)
        rates = {"lr": 1e-6, "critic_lr": 0.0, "kl_coef": 0.0, "value_weight": 0.0}
        assert ask(protocol.Update(batches=batches, policy=True, limits=loaded.limits, **rates)).applied

    sample(2)
    torch.cuda.reset_peak_memory_stats()
    prefill_seconds, _ = timed(lambda: sample(1))
    sample_seconds, groups = timed(lambda: sample(job.new_tokens))
    learn(groups)
    learn_seconds, _ = timed(lambda: learn(groups))
    return {
        "sampled_per_second": job.sampled_tokens / sample_seconds,
        "learned_per_second": job.sampled_tokens / learn_seconds,
        "step_per_second": job.sampled_tokens / (sample_seconds + learn_seconds),
        "decode_seconds": sample_seconds - prefill_seconds,
        "learn_seconds": learn_seconds,
        "peak_bytes": torch.cuda.max_memory_allocated(),
        "features": {v.feature: f"{'on' if v.on else 'off'}: {v.why}" for v in verdicts}
        | {name: f"off: {why}" for name, why in untried.unwanted.items()},
    }


def plain_path(job: Job) -> dict:
    """It samples one group after another, so one group shows its rate."""
    found = headway(replace(job, prompts=1), fast_path=False)
    return {name: value for name, value in found.items() if not name.endswith("seconds")}


def generate(job: Job) -> dict:
    """transformers' own sampling, with no adapter."""
    from transformers import AutoModelForCausalLM

    torch.backends.cuda.enable_cudnn_sdp(False)  # it would plan anew for every length
    model = AutoModelForCausalLM.from_pretrained(job.folder, dtype=torch.bfloat16, device_map="cuda:0")
    ids = torch.tensor(job.prompt_ids()).repeat_interleave(job.group, 0).to("cuda")

    def sample(tokens: int) -> None:
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=True, top_k=0, **lengths)

    sample(2)
    seconds, _ = timed(lambda: sample(job.new_tokens))
    return {"sampled_per_second": job.sampled_tokens / seconds, "peak_bytes": torch.cuda.max_memory_allocated()}


def trl(job: Job) -> dict:
    """The second step of TRL's synchronous GRPOTrainer, which samples with `generate`."""
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    from bench.trl_baseline import Clock

    def reward(completions: list, **_: object) -> list[float]:
        return [number % 2 for number in range(len(completions))]

    torch.backends.cuda.enable_cudnn_sdp(False)
    rows, clock = [{"prompt": " ".join(map(str, ids))} for ids in job.prompt_ids()], Clock()
    with tempfile.TemporaryDirectory() as out:
        options = GRPOConfig(
            out,
            bf16=True,
            model_init_kwargs={"dtype": "bfloat16"},
            gradient_checkpointing=False,
            num_generations=job.group,
            per_device_train_batch_size=job.group,
            gradient_accumulation_steps=job.prompts,
            max_completion_length=job.new_tokens,
            generation_kwargs={"min_new_tokens": job.new_tokens},
            max_steps=2,
            save_strategy="no",
            report_to="none",
        )
        lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        data = Dataset.from_list(rows * 2)
        GRPOTrainer(job.folder, reward, args=options, train_dataset=data, peft_config=lora, callbacks=[clock]).train()
    seconds = clock.marks[1] - clock.marks[0]
    return {"step_per_second": job.sampled_tokens / seconds, "peak_bytes": torch.cuda.max_memory_allocated()}


def vllm(job: Job) -> dict:
    """vLLM's engine by itself, with no server and no adapter. It takes what memory there is, so none is reported."""
    from vllm import LLM, SamplingParams

    longest, eager = job.prompt_tokens + job.new_tokens + 1, job.shape == "tiny"
    engine = LLM(job.folder, dtype="bfloat16", max_model_len=longest, generation_config="vllm", enforce_eager=eager)

    def sample(prompts: list[list[int]], tokens: int) -> float:
        options = SamplingParams(n=job.group, max_tokens=tokens, ignore_eos=True, logprobs=0, detokenize=False)
        began = time.perf_counter()
        engine.generate([{"prompt_token_ids": ids} for ids in prompts], options, use_tqdm=False)
        return time.perf_counter() - began

    sample([ids[::-1] for ids in job.prompt_ids()], 2)  # other prompts, or it would find them cached
    return {"sampled_per_second": job.sampled_tokens / sample(job.prompt_ids(), job.new_tokens)}


if __name__ == "__main__":
    print("\n" + json.dumps(globals()[sys.argv[1]](Job(**json.loads(sys.argv[2])))))
