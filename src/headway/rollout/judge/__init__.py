"""A model on another server as a source of reward."""
