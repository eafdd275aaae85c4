"""Processes and deadlines. Nothing here knows about reinforcement learning."""
