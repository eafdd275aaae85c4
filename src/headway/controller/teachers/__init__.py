"""Who grades the sampled tokens in distillation: a model in a process of ours, or a vLLM server."""
