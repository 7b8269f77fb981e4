"""The two waits on asyncio's locks whose answer to a cancel differs between Pythons."""

import asyncio
from collections import deque
from typing import Any


async def acquire(semaphore: Any) -> bool:
    """`Semaphore.acquire`."""
    if not semaphore.locked():
        semaphore._value -= 1
        return True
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
        condition.notify()  # This waiter will not act on its turn, so the next one gets it.
    raise cancel
