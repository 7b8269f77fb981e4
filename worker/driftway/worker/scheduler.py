"""Starting the runs of schedules that are due. Every worker tries, and a fence picks one."""

from zoneinfo import ZoneInfoNotFoundError

from driftway.model.errors import UsageError
from driftway.model.ids import new_id, tick_id
from driftway.model.log import log
from driftway.model.ticks import LATE
from driftway.store.database import Database
from driftway.store.writes import schedules
from driftway.store.writes.schedules import Firing, ScheduleRow


def firing_of(row: ScheduleRow) -> Firing:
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
    def __init__(self, database: Database) -> None:
        self._database = database
        self._unreadable: list[str] = []
        """Schedules that are left to other workers, as when this one's time zones are too old."""

    async def fire_due(self) -> schedules.FiredTicks:
        """Move each of a page of schedules on by one tick."""
        firings = []
        for row in await schedules.due(self._database, self._unreadable):
            try:
                firings.append(firing_of(row))
            except (ZoneInfoNotFoundError, UsageError) as error:
                self._unreadable.append(row.id)
                log().error(
                    "This worker cannot time a schedule", schedule=row.name, cause=str(error)
                )
        if not firings:
            return schedules.FiredTicks(0, [], [])
        fired = await schedules.fire(self._database, firings)
        for tick in fired.skipped:
            log().info("A schedule skipped a tick", schedule=tick.schedule, cause=tick.cause)
        return fired
