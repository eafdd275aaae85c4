"""The Python API. Each function checks its settings, then hands the work to a supervised tree of processes."""
