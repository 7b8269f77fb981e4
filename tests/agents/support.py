from tests.space import until


async def result_of(run):
    """Return the run's result, and fail at once with the reason if it blocks."""

    async def has_closed():
        found = await run.describe()
        assert found.block is None, f"{found.block}\n{found.block.traceback}"
        return found.closed_at

    await until(has_closed)
    return await run.result()
