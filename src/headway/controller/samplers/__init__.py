"""How the controller gets completions from the built-in sampler or from vLLM."""
