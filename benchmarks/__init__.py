"""Benchmarks of Driftway and other engines on the same machine. See docs/performance.md."""
