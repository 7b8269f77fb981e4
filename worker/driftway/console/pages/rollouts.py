"""Where each build stands on each queue."""

import asyncio

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Client
from driftway.console.pages.actions import confirmation
from driftway.console.site import Site
from driftway.monitoring.queues import queue_statuses
from driftway.release import Rollouts, Wave
from driftway.release.rollouts import describe_policy
from driftway.store.reads import stats


class Standing(Struct, frozen=True):
    wave: Wave
    waited: float
    """For how many seconds the oldest of its backlog has been due."""
    drained: int | None
    """With no share of new runs: how many have closed since the queue's policy changed."""


async def count_waves(client: Client) -> list[Standing]:
    database = await client.connection().database()
    waves = await Rollouts(client).status()
    ages = {(lane.queue, lane.marker): lane.age for lane in await queue_statuses(database, limit=1)}
    draining = any(wave.share == 0 and wave.open for wave in waves)
    closed = await stats.closed_since_change(database) if draining else {}
    standings = []
    for wave in waves:
        lane = wave.queue, wave.marker or ""
        waited = ages.get((wave.queue, wave.marker), 0.0)
        standings.append(Standing(wave, waited, closed.get(lane, 0) if wave.share == 0 else None))
    return standings


async def show(site: Site, request: Request) -> Response:
    rollouts = Rollouts(site.client)
    standings, policies, log = await asyncio.gather(
        site.tally(count_waves), rollouts.policies(), rollouts.log()
    )
    return site.render(
        "rollouts.html",
        standings=standings,
        policies={policy.queue: describe_policy(policy) for policy in policies},
        log=log,
        done=confirmation(request),
    )
