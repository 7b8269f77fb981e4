import asyncio

from tests.space import until

PATCH = 'if patched("v"): await validate()'
DEPRECATED = 'deprecate_patch("v"); await validate()'
UNGUARDED = "await validate()"
YES = {"approved": True}


async def reaches(run, event):
    async def found():
        return event in [item.type for item in await run.history()]

    await until(found, f"{run.id} to have {event}")


async def waiting(client, *ids, big=False, **options):
    """Start orders, and let them get as far as their decision."""
    runs = await asyncio.gather(*(client.start("Order", big, id=id, **options) for id in ids))
    for run in runs:
        await reaches(run, "TimerStarted")
    return runs


async def finish(run):
    await run.signal("decide", YES)
    return await run.result(timeout=30)
