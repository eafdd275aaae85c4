"""Time vLLM's sampling, for bench.samplers: `python vllm_baseline.py MODEL DTYPE JOB`. Prints tokens a second."""

import json
import statistics
import sys
import time
from pathlib import Path

from vllm import LLM, SamplingParams


def main(model: str, dtype: str, job: str) -> None:
    engine = LLM(model, dtype=dtype, max_model_len=1024, enforce_eager=True, generation_config="vllm")
    rates = {}
    for name, work in json.loads(Path(job).read_text()).items():
        settings, found = SamplingParams(n=work["n"], max_tokens=work["max_tokens"], logprobs=0, detokenize=False), []
        for prompts in work["steps"]:
            began = time.perf_counter()
            answers = engine.generate([{"prompt_token_ids": ids} for ids in prompts], settings, use_tqdm=False)
            tokens = sum(len(reply.token_ids) for answer in answers for reply in answer.outputs)
            found.append(tokens / (time.perf_counter() - began))
        rates[name] = statistics.median(found[1:])
    print(json.dumps(rates))


if __name__ == "__main__":
    main(*sys.argv[1:])
