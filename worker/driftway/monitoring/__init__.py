"""Monitoring for operators: queue status, `dw doctor`, health probes and Prometheus metrics."""
