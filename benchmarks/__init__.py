"""Driftway beside other engines, on the same servers in the same run. See docs/performance.md."""
