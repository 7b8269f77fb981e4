"""Notice activity code that goes on running after its attempt has ended."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable

import anyio

from driftway.model.log import log
from driftway.worker.activities.admission import Admission
from driftway.worker.activities.attempt import ActivityTask
from driftway.worker.activities.executor import ActivityExecutor

_CHECKS_PER_GRACE = 4


async def replace_hung_slots(
    executor: ActivityExecutor,
    admission: Admission,
    grace_seconds: float,
    on_change: Callable[[list[str]], Awaitable[None]],
) -> None:
    """Until cancelled, give each pool a spare slot for every hung activity that occupies one.

    An activity is hung if its code is still running `grace_seconds` after it timed out or was
    abandoned. Python cannot stop a thread, so only a restart gets rid of it. `on_change` is
    given the name of each hung activity.
    """
    ended_at: dict[ActivityTask, float] = {}
    hung: set[ActivityTask] = set()
    while True:
        await anyio.sleep(grace_seconds / _CHECKS_PER_GRACE)
        now = time.monotonic()
        ended_at = {task: ended_at.get(task, now) for task in executor.running if task.ended}
        known, hung = hung, {task for task, at in ended_at.items() if now - at >= grace_seconds}
        for task in hung - known:
            log().warning(
                "An activity is hung: its attempt has ended, but its code has not stopped",
                activity=task.call.name,
                workflow_id=task.attempt.workflow_id,
                attempt=task.attempt.attempt,
            )
        counts = Counter(task.pool for task in hung)
        for pool in admission.pools:
            before = pool.usage()
            admission.set_hung(pool, counts[pool])
            if pool.usage().exhausted and not before.exhausted:
                log().error(
                    "A pool has as many hung activities as slots. Restart this worker, and "
                    "give the calls that they are blocked in a timeout",
                    pool=before.pool,
                    hung=counts[pool],
                    activities=sorted({task.call.name for task in hung if task.pool is pool}),
                )
        if hung != known:
            await on_change([task.call.name for task in hung])
