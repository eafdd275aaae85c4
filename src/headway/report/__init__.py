"""Show a run: its progress on a terminal or in a notebook, and its HTML report."""
