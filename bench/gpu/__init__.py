"""The benchmark for a GPU: `make bench-gpu`. It needs no network and no model files."""
