"""Comparing a build with the contracts under which data was stored and is still being sent."""
