"""Read rows, draw them in order, and render them into tokens with the chat template."""
