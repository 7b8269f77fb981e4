"""Recognising values that came from environment variables.

They may be secrets, and they differ between a laptop, CI and production. So contracts and lock
files neither hold them nor compare them.
"""

import os

_SHORTEST = 6
"""A shorter value, such as `1` or `true`, turns up inside other values by chance."""


def variables_in(text: str, source: str) -> dict[str, str]:
    """Return the variables whose value is in the text and not in the source, the longest first."""
    found = [
        (name, value)
        for name, value in os.environ.items()
        if (value in text if len(value) >= _SHORTEST else value == text and value.isalpha())
        and value not in source
    ]
    return dict(sorted(found, key=lambda variable: (-len(variable[1]), variable[0])))
