"""The run folder. Nothing here needs torch."""
