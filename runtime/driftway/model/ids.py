"""Ids of runs, tasks and scheduled runs.

The caller generates a run's id, so that it can safely resend a request whose reply was lost.
"""

import os
import random
import time
from datetime import datetime

# A generator of our own, because os.urandom would cost every turn a system call.
_turn_ids = random.Random()
os.register_at_fork(after_in_child=_turn_ids.seed)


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


def new_turn_id() -> int:
    """Return a random id for a turn. Its number is given out again if a failover loses the turn."""
    return _turn_ids.getrandbits(63)


def task_key(chain: str, generation: int, step: int, turn_id: int | None) -> str:
    """Return the key of an activity's task, which is also its idempotency key.

    It includes part of the id of the turn that made the call, so a call that replaces a lost one
    gets another key. That part has ten digits, which clients of schema 10 accept in a token.

    With no `turn_id`, this is the plain key that workers of schema 10 and earlier expect.
    """
    if turn_id is None:
        return f"{run_id_of(chain, generation)}:{step}"
    return f"{chain}.{turn_id % 10**10:010}:{step}"


def chain_of_task(key: str) -> str:
    """Return the id of the row of the run that a task belongs to."""
    return key.partition(":")[0].partition(".")[0]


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
