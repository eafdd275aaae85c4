"""Explain a stuck job, of any framework. Nothing here imports torch."""
