"""The order of a worker's waiting runs, when some have a priority or a limit key.

It follows the order of sweeps (store/sql/routines/order.sql). Weights play no part here, because a
sweep has applied them in choosing these runs.
"""

import random
from collections import OrderedDict, deque
from typing import Generic, TypeVar

from driftway.store.constants import AGEING_PERIOD, BEGUN_SHARE
from driftway.store.writes.workers import Rank

T = TypeVar("T")

NEW_EVERY = round(1 / (1 - BEGUN_SHARE))


class _Level(Generic[T]):
    """The items of one priority, by limit key. The first key has the next turn."""

    def __init__(self) -> None:
        self.begun: OrderedDict[str, deque[T]] = OrderedDict()
        self.new: OrderedDict[str, deque[T]] = OrderedDict()
        self._taken = 0

    def pop(self) -> T:
        self._taken += 1
        keys = (self.begun or self.new) if self._taken % NEW_EVERY else (self.new or self.begun)
        key, items = keys.popitem(last=False)
        item = items.popleft()
        if items:
            keys[key] = items
        return item


class RankedQueue(Generic[T]):
    """Gives the highest priority first, then runs that have begun, then each limit key in turn.

    Lower priorities always get a share, because a run's claim expires while it waits here.
    """

    def __init__(self) -> None:
        self._levels: dict[int, _Level[T]] = {}
        self._passed_over = 0
        self.size = 0

    def add(self, item: T, is_new: bool, rank: Rank) -> None:
        if (level := self._levels.get(rank.priority)) is None:
            level = self._levels[rank.priority] = _Level()
        (level.new if is_new else level.begun).setdefault(rank.limit_key, deque()).append(item)
        self.size += 1

    def pop(self) -> T:
        levels = self._levels
        priority = max(levels)
        self._passed_over = self._passed_over + 1 if len(levels) > 1 else 0
        if self._passed_over == AGEING_PERIOD:
            self._passed_over = 0
            priority = random.choice([lower for lower in levels if lower < priority])
        level = levels[priority]
        item = level.pop()
        if not (level.begun or level.new):
            del levels[priority]
        self.size -= 1
        return item
