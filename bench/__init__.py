"""Benchmarks and long drills. Each is run by a make target."""
