"""Scaling benchmarks: each of Driftway's code paths, timed at two sizes."""
