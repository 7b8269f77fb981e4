"""Driftway alone, on each of its paths, at two sizes."""
