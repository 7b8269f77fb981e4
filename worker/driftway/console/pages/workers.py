"""Queues, and the live workers that serve them."""

import asyncio
from collections import Counter

from starlette.requests import Request
from starlette.responses import Response

from driftway.console.pages.rollouts import Standing, count_waves
from driftway.console.site import Site
from driftway.model.names import in_words
from driftway.store.writes import queue_limits, workers


async def show(site: Site, request: Request) -> Response:
    database = await site.database()
    standings, members = await asyncio.gather(site.tally(count_waves), workers.live(database))
    serving = Counter(queue for member in members for queue in member.queues)
    queues: dict[str, list[Standing]] = {queue: [] for queue in serving}
    for standing in standings.value or ():
        queues.setdefault(standing.wave.queue, []).append(standing)
    return site.render(
        "workers.html",
        standings=standings,
        queues=sorted(queues.items()),
        serving=serving,
        members=members,
        limits=await queue_limits.limits(database),
        in_words=in_words,
    )
