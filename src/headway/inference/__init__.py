"""Generate completions from the policy. There are two samplers, and `controller/samplers/` drives either.

`builtin/` runs in the learner, on its weights. To see how a token is drawn from the logits, read
`builtin/token_sampler.py`. To follow a whole request, start at `builtin/session.py`.

`vllm/` starts vLLM servers and sends them requests. There, vLLM draws the tokens.
"""
