"""The built-in sampler, which runs in the learner, on its weights."""
