"""Ids of runs, tasks and scheduled runs.

The caller generates a run's id, so that it can safely resend a request whose reply was lost.
"""

import os
import time
from datetime import datetime


def ordered_id(at: float, entropy: bytes) -> str:
    """Return a version 7 UUID. These sort by time, which keeps indexes small and lists in order."""
    stamp, rest = f"{int(at * 1000):012x}", entropy.hex()
    return f"{stamp[:8]}-{stamp[8:]}-7{rest[:3]}-8{rest[3:6]}-{rest[6:18]}"


def new_id() -> str:
    now = time.time()
    # The first twelve bits count fractions of the millisecond, so one caller's ids stay in order.
    fraction = int(now * 1000 % 1 * 4096) << 4
    return ordered_id(now, fraction.to_bytes(2) + os.urandom(7))


def run_id_of(chain: str, generation: int) -> str:
    """Return a run's id: the id of the first run, plus a number after each continue-as-new."""
    return f"{chain}.{generation}" if generation else chain


def task_key(run_id: str, step: int) -> str:
    """Return the key of an activity's task, which is also its idempotency key."""
    return f"{run_id}:{step}"


def tick_id(schedule: str, tick: datetime) -> str:
    """Return the workflow id of the run that a schedule starts at `tick`, a time in UTC."""
    precision = "milliseconds" if tick.microsecond else "seconds"
    return f"{schedule}-{tick.isoformat(timespec=precision).replace('+00:00', 'Z')}"


def tick_in(workflow_id: str, schedule: object) -> datetime | None:
    """Return the time in an id made by `tick_id`, or None if this schedule did not make it."""
    if schedule is None or not workflow_id.startswith(prefix := f"{schedule}-"):
        return None
    try:
        return datetime.fromisoformat(workflow_id.removeprefix(prefix))
    except ValueError:
        return None
