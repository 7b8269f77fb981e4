"""Carry the current OpenTelemetry span to an activity process, as the parent of its spans.

Neither side imports OpenTelemetry unless the worker's process already uses it.
"""

import sys


def current() -> dict[str, str]:
    carrier: dict[str, str] = {}
    if (propagate := sys.modules.get("opentelemetry.propagate")) is not None:
        propagate.inject(carrier)
    return carrier


def attach(carrier: dict[str, str]) -> None:
    """Make the span current for the rest of this `contextvars` context."""
    if carrier:
        from opentelemetry import context, propagate

        context.attach(propagate.extract(carrier))
