import asyncio
import itertools

from driftway.console.cached_counts import CachedCount


async def test_a_slow_count_does_not_hold_the_page_and_is_redone_after_a_change():
    gate, calls = asyncio.Event(), itertools.count(1)

    async def count():
        number = next(calls)
        await gate.wait()
        return number

    cached = CachedCount(count, asyncio.Lock())
    first = await cached.read()
    assert (first.value, first.counting) == (None, True)
    cached.invalidate()
    gate.set()
    second = await cached.read()
    assert (second.value, second.counting) == (2, False)
