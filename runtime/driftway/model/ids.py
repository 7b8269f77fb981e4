"""Ids that callers make, so that a request whose reply was lost can be sent again."""

import os
import time


def ordered_id(at: float, entropy: bytes) -> str:
    """A version 7 UUID. Ids made later sort later, which keeps indexes small and lists in order."""
    stamp, rest = f"{int(at * 1000):012x}", entropy.hex()
    return f"{stamp[:8]}-{stamp[8:]}-7{rest[:3]}-8{rest[3:6]}-{rest[6:18]}"


def new_id() -> str:
    now = time.time()
    # The first twelve bits count fractions of the millisecond, so one caller's ids stay in order.
    fraction = int(now * 1000 % 1 * 4096) << 4
    return ordered_id(now, fraction.to_bytes(2) + os.urandom(7))


def run_id_of(chain: str, generation: int) -> str:
    """A run's id: that of its chain, and a number after each continue-as-new."""
    return f"{chain}.{generation}" if generation else chain


def task_key(run_id: str, step: int) -> str:
    """The key of an activity's row, which is also its idempotency key."""
    return f"{run_id}:{step}"
