"""The built-in sampler, which runs in the learner, on its weights.

session.py        the entry point: takes requests, and returns completions
engine.py         one step: schedule, run the model, retire what has finished
scheduler.py      which sequences run, and which pages of the KV cache each has
model_runner.py   the model's passes: prefill and decode
token_sampler.py  how a token is drawn from the logits, and when a completion ends
kv_cache.py       the tensors of the paged KV cache
state_cache.py    the tensors of a hybrid model's recurrent states
sequence.py       a completion while it is being generated
weights.py        a copy of the weights that is faster to decode with
plain.py          the fallback for models that the engine cannot run
"""
