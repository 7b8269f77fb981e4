"""Writing to many runs when another transaction may hold some of their rows."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from driftway.store.database import NOWAIT, LockTimeoutError

T = TypeVar("T")


async def skipping_locked(write: Callable[[list[T]], Awaitable[None]], ids: list[T]) -> list[T]:
    """Write a batch with a `may_split` statement. Return the ids left out because of a lock.

    It never waits for a lock, since it would hold the locks of other runs meanwhile.
    """
    token = NOWAIT.set(True)
    try:
        await write(ids)
    except LockTimeoutError:
        if len(ids) == 1:
            return ids
        half = len(ids) // 2
        return await skipping_locked(write, ids[:half]) + await skipping_locked(write, ids[half:])
    finally:
        NOWAIT.reset(token)
    return []
