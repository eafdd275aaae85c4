"""From prompts to a step's batch: which to draw, their way through the sampler and the rewards, and when it is full."""
