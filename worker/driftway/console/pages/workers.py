"""The workers page: queues, their limits, and the live workers that serve them."""

import asyncio
from collections import Counter

from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Client
from driftway.console.pages.rollouts import RolloutRow, count_rollouts
from driftway.console.site import Site
from driftway.model.names import in_words


async def show(site: Site, request: Request) -> Response:
    rollout_rows, limits, live = await asyncio.gather(
        site.cached(count_rollouts), site.cached(Client.limits), site.live_workers()
    )
    serving = Counter(queue for worker in live for queue in worker.queues)
    queues: dict[str, list[RolloutRow]] = {queue: [] for queue in serving}
    for row in rollout_rows.value or ():
        queues.setdefault(row.wave.queue, []).append(row)
    return site.render(
        "workers.html",
        rollout_rows=rollout_rows,
        queues=sorted(queues.items()),
        serving=serving,
        workers=live,
        counted_limits=limits,
        limits=limits.value or [],
        in_words=in_words,
    )
