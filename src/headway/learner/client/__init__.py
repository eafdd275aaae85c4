"""The controller's side of the learners. Nothing here imports torch."""
