"""Watching a fleet: queues, a health check of the installation, probes and metrics."""
