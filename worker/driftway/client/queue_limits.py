"""Validate and set the limits of a queue, or of one of its limit keys."""

from typing import TypedDict

from driftway.client.connection import Connection
from driftway.model.admin import QueueLimits
from driftway.model.errors import UsageError
from driftway.model.limits import KEY_WEIGHT, QUEUE_LIMIT
from driftway.model.names import Duration, check_duration, check_limit_key, check_queue
from driftway.store.constants import REMOVE_LIMIT
from driftway.store.writes import queue_limits


class LimitOptions(TypedDict, total=False):
    """The keywords of `Client.set_limits`."""

    concurrency: int | None
    """How many of the queue's activities run at once. 0 pauses them, and None is no limit."""
    rate: int | None
    """How many attempts may start in any `period`. None means no limit."""
    period: Duration
    """The period of `rate`. The default is one second."""
    per_key: int
    """How many activities with the same `limit_key` run at once. The default is 1."""
    open_runs: int | None
    """How many runs with the same `limit_key` may be open at once. None means no limit."""
    key: str | None
    """Set this limit key's own `concurrency`, `rate`, `open_runs` and `weight`, not the queue's."""
    weight: int
    """With `key`: its share, relative to the other keys. The default is 1."""


async def set_limits(connection: Connection, queue: str, given: LimitOptions) -> QueueLimits:
    queue = check_queue(queue)
    if unknown := given.keys() - LimitOptions.__annotations__.keys():
        known = ", ".join(LimitOptions.__annotations__)
        raise UsageError(f"A queue has no limit {min(unknown)!r}. It has: {known}.")
    concurrency = per_key = rate = period = open_runs = weight = None
    key = check_limit_key(given.get("key"))
    if key is None and "weight" in given:
        raise UsageError("A weight is for one limit key. Give the key too.")
    if key is not None and "per_key" in given:
        raise UsageError("per_key is for all of a queue's keys. For one key, give concurrency.")
    if "weight" in given:
        weight = _count(given["weight"], "weight", 1, KEY_WEIGHT)
    if "open_runs" in given:
        open_runs = _count_or_remove(given["open_runs"], "limit on open runs", 0)
    if "concurrency" in given:
        concurrency = _count_or_remove(given["concurrency"], "concurrency", 0)
    if "per_key" in given:
        per_key = _count(given["per_key"], "limit per key", 1)
    if "rate" in given:
        rate = _count_or_remove(given["rate"], "rate", 1)
    if given.get("rate") is not None:
        period = check_duration(given.get("period", 1), "period")
    elif "period" in given:
        raise UsageError("A period needs a rate: how many attempts may begin in it.")
    database = await connection.database()
    if key is None:
        change = queue_limits.set_limits(
            database, queue, concurrency, per_key, rate, period, open_runs
        )
    else:
        change = queue_limits.set_key_limits(
            database, queue, key, concurrency, rate, period, open_runs, weight
        )
    connection.notify(await change)
    [limits] = await queue_limits.limits(database, queue)
    return limits


def _count_or_remove(value: int | None, what: str, minimum: int) -> int:
    return REMOVE_LIMIT if value is None else _count(value, what, minimum)


def _count(value: object, what: str, minimum: int, maximum: int = QUEUE_LIMIT) -> int:
    if type(value) is not int or not minimum <= value <= maximum:
        raise UsageError(
            f"The {what} is {value!r}. Give a whole number from {minimum} to {maximum:,}."
        )
    return value
