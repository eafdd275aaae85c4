"""Score a run's episodes again: rebuild what the rewards got, and compare the scores."""
