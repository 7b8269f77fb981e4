"""`Semaphore.acquire` and `Condition.wait` for workflow code.

How the standard methods handle a cancel differs between Python versions.
"""

import asyncio
from collections import deque
from typing import Any


async def acquire(semaphore: Any) -> bool:
    """`Semaphore.acquire`, for a semaphore that is locked."""
    if semaphore._waiters is None:
        semaphore._waiters = deque()
    waiters, granted = semaphore._waiters, semaphore._get_loop().create_future()
    waiters.append(granted)
    try:
        await granted
    except asyncio.CancelledError:
        if granted.done() and not granted.cancelled():
            semaphore._value += 1
        raise
    finally:
        waiters.remove(granted)
        while semaphore._value > 0 and not all(waiter.done() for waiter in waiters):
            semaphore._wake_up_next()
    return True


async def wait(condition: Any) -> bool:
    """`Condition.wait`."""
    if not condition.locked():
        raise RuntimeError("A Condition must be acquired before it is waited on.")
    notified = condition._get_loop().create_future()
    condition.release()
    condition._waiters.append(notified)
    cancel = None
    try:
        await notified
    except asyncio.CancelledError as error:
        cancel = error
    finally:
        condition._waiters.remove(notified)
    while True:
        try:
            await condition.acquire()
            break
        except asyncio.CancelledError as error:
            cancel = error
    if cancel is None:
        return True
    if not notified.cancelled():
        condition.notify()  # Pass the unused notification to the next waiter.
    raise cancel
