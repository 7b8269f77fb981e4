"""Monitoring for operators: `dw doctor`, health probes and Prometheus metrics."""
