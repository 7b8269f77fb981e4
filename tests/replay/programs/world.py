"""What is the same on both sides of the comparison: inputs, durations and how values are written.

Every timer, activity and message of a program falls at a time of its own. So nothing depends on
how a tie is broken, which plain asyncio does not promise, and all times can be compared exactly.
"""

import gc
import hashlib
import importlib.util
import json
import sys
from datetime import datetime
from pathlib import Path
from zoneinfo import ZoneInfo

from pydantic import BaseModel

TICK = 1 / 64
"""Exact both as a float and in the microseconds that history keeps."""
TICKS = 1_000_000
LONG = 2_000_000
"""Seconds within which all of a block's work ends, with whatever it left in the background."""

# The third run is at work when the first two close. Each date is just before a clock change.
RUNS = {
    "ann": (0, datetime(2025, 3, 29, 9, tzinfo=ZoneInfo("Europe/Berlin"))),
    "bob": (0, datetime(2025, 11, 2, 1, 30, fold=1, tzinfo=ZoneInfo("America/New_York"))),
    "cat": (LONG, datetime(2025, 10, 4, 12, tzinfo=ZoneInfo("Australia/Sydney"))),
}


def duration_of(activity, label):
    if activity == "price":
        return 0
    digest = hashlib.sha256(f"{activity} {label}".encode()).digest()
    return (1 + int.from_bytes(digest) % TICKS) * TICK


def describe(value):
    """Text that differs whenever code could tell two values apart, but for the order of a set."""
    match value:
        case datetime():
            return f"{value.isoformat()} in {value.tzinfo}, fold {value.fold}"
        case BaseModel():
            return f"{value!r} with {sorted(value.model_fields_set)} set"
        case set() | frozenset():
            return f"{type(value).__name__}({sorted(map(describe, value))})"
        case dict():
            return f"dict({', '.join(sorted(map(describe, value.items())))})"
        case list() | tuple():
            return f"[{', '.join(map(describe, value))}]"
    return repr(value)


def finish(coroutine):
    """The result of an activity's function, which never waits."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("An activity of the library waited.")


def load(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = sys.modules[path.stem] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def main(observe):
    """Print, as JSON by file name, what `observe` makes of each program in the given folder."""
    seen = {}
    for path in sorted(Path(sys.argv[1]).glob("program_*.py")):
        gc.collect()
        gc.freeze()  # Programs force collections, which need not walk every imported module.
        seen[path.name] = json.dumps(observe(path))
    print(json.dumps(seen))
