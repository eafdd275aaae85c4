"""Data, chat templates and rewards."""
