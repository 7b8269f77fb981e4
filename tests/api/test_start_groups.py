import asyncio

from driftway.api.start_groups import StartGroups


async def test_one_caller_never_waits():
    groups = StartGroups()
    for _ in range(3):
        assert groups.enter() is None
        groups.leave()


async def test_concurrent_starts_are_released_together_and_a_missing_one_holds_nobody():
    groups = StartGroups()
    first, second, third = (groups.enter() for _ in range(3))
    assert first is None
    second.cancel()  # Its caller has gone.
    await third
    for _ in range(3):
        groups.leave()

    waiting = [groups.enter(), groups.enter()]
    assert not any(each.done() for each in waiting)
    assert groups.enter() is None
    assert all(each.done() for each in waiting)
    for _ in range(3):
        groups.leave()

    await asyncio.wait_for(groups.enter(), 60)
    groups.leave()
    assert groups.enter() is None
