"""The rollouts page: the share, workers and open runs of each build on each queue."""

import asyncio

from msgspec import Struct
from starlette.requests import Request
from starlette.responses import Response

from driftway.client import Client
from driftway.console.pages.actions import confirmation
from driftway.console.site import Site
from driftway.release import Rollouts, Wave
from driftway.release.rollouts import describe_policy


class RolloutRow(Struct, frozen=True):
    """One compatibility marker on one queue."""

    wave: Wave
    waited: float
    """Seconds for which the oldest task in its backlog has been due."""
    drained: int | None
    """If it gets no new runs: how many of its runs have closed since the policy changed."""


async def count_rollouts(client: Client) -> list[RolloutRow]:
    waves = await Rollouts(client).status()
    queues = await client.admin.queues(count_up_to=1)
    ages = {(status.queue, status.marker): status.age for status in queues}
    draining = any(wave.share == 0 and wave.open for wave in waves)
    closed = await client.admin.closed_since_rollout() if draining else {}
    rollout_rows = []
    for wave in waves:
        key = wave.queue, wave.marker
        waited = ages.get(key, 0.0)
        rollout_rows.append(
            RolloutRow(wave, waited, closed.get(key, 0) if wave.share == 0 else None)
        )
    return rollout_rows


async def show(site: Site, request: Request) -> Response:
    rollouts = Rollouts(site.client)
    rollout_rows, policies, log = await asyncio.gather(
        site.cached(count_rollouts), rollouts.policies(), rollouts.log()
    )
    return site.render(
        "rollouts.html",
        rollout_rows=rollout_rows,
        policies={policy.queue: describe_policy(policy) for policy in policies},
        last_changes={policy.queue: policy.change for policy in policies},
        promoted={(policy.queue, policy.current) for policy in policies},
        log=log,
        done=confirmation(request),
    )
