"""Start the runs of schedules that are due. Every worker tries; the due time is the fence."""

from zoneinfo import ZoneInfoNotFoundError

from driftway.model.errors import UsageError
from driftway.model.ids import new_id, tick_id
from driftway.model.log import log
from driftway.model.ticks import LATE
from driftway.store.database import Database
from driftway.store.locked_runs import skipping_locked
from driftway.store.writes import schedules
from driftway.store.writes.schedules import Firing, ScheduleRow


def firing_of(row: ScheduleRow) -> Firing:
    """Apply a due schedule's missed-tick policy: which tick starts a run, and which is next."""
    assert row.due_at is not None
    timing, tick = row.timing, row.due_at
    if row.missed == "latest":
        tick = timing.latest(tick, row.now)
    elif row.missed == "skip" and tick <= row.now - LATE:
        tick = timing.after(row.now - LATE)
    starts = tick <= row.now
    return Firing(
        row.id,
        row.due_at,
        timing.after(tick) if starts else tick,
        tick if starts else None,
        new_id(),
        tick_id(row.name, tick),
    )


class Scheduler:
    """Computes ticks, which SQL cannot do. `Maintenance` calls it when a schedule is due."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._unsupported: list[str] = []
        """Schedules that this worker cannot compute, as when its time zone data is too old."""

    async def fire_due(self) -> schedules.FiredTicks:
        """Advance one page of due schedules by one tick each."""
        firings = []
        for row in await schedules.due(self._database, self._unsupported):
            try:
                firings.append(firing_of(row))
            except (ZoneInfoNotFoundError, UsageError) as error:
                self._unsupported.append(row.id)
                log().error(
                    "This worker cannot compute the schedule's ticks; leaving it to other workers",
                    schedule=row.name,
                    cause=str(error),
                )
        parts: list[schedules.FiredTicks] = []

        async def fire(batch: list[Firing]) -> None:
            parts.append(await schedules.fire(self._database, batch))

        if firings:
            # A tick waits for a later pass while an uncommitted start has its workflow id.
            await skipping_locked(fire, firings)
        fired = schedules.FiredTicks(
            sum(part.count for part in parts),
            [tick for part in parts for tick in part.skipped],
            [notification for part in parts for notification in part.notifications],
        )
        for tick in fired.skipped:
            log().info("A schedule skipped a tick", schedule=tick.schedule, cause=tick.cause)
        return fired
