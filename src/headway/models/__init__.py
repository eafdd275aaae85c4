"""Loading a model and running it with shared prompts."""
