"""Carry the current OpenTelemetry span from an HTTP caller, or to an activity process.

OpenTelemetry is imported only if this process or its worker already uses it.
"""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

_PROPAGATE = "opentelemetry.propagate"


def current() -> dict[str, str]:
    """Return the headers that name the current span. They are empty if there is none."""
    carrier: dict[str, str] = {}
    if _PROPAGATE in sys.modules:
        sys.modules[_PROPAGATE].inject(carrier)
    return carrier


def awaits_parent() -> bool:
    """Return whether this process traces, and no middleware has started a span already."""
    return _PROPAGATE in sys.modules and not current()


@contextmanager
def under(carrier: Mapping[str, str]) -> Iterator[None]:
    """Make the span that these headers name the parent of new spans."""
    if not carrier:
        yield
        return
    from opentelemetry import context, propagate

    token = context.attach(propagate.extract(carrier))
    try:
        yield
    finally:
        context.detach(token)
