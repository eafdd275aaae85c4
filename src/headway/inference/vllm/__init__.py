"""vLLM's HTTP server as the sampler. Nothing here imports vLLM or torch."""
