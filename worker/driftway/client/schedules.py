"""`client.schedules`: create, inspect and operate schedules."""

from collections.abc import Callable, Mapping
from datetime import datetime
from typing import Any, TypedDict, TypeVarTuple, Unpack, overload
from uuid import NAMESPACE_OID, uuid5

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from driftway.client.choices import check_policy
from driftway.client.connector import Connector
from driftway.client.run import Run
from driftway.client.targets import target_of
from driftway.client.views import check_limit, utc_time
from driftway.model.attributes import SCHEDULE, Given, Value, changed, check_attributes
from driftway.model.errors import DriftwayError, UsageError
from driftway.model.events import Start, decode_start, to_text
from driftway.model.ids import new_id
from driftway.model.limits import SCHEDULE_NAME_LENGTH
from driftway.model.names import (
    Duration,
    check_limit_key,
    check_name,
    check_timeout,
    in_words,
)
from driftway.model.payloads.serializer import UNTYPED, decode_shown
from driftway.model.ticks import Missed, Overlap, timing_of
from driftway.store.blobs import writing
from driftway.store.writes import schedules, workers
from driftway.store.writes.schedules import NewSchedule, ScheduleRow
from driftway.workflow.declare import Handles
from driftway.workflow.runtime import Pending

Ts = TypeVarTuple("Ts")

_UPCOMING = 5


class ScheduleExistsError(DriftwayError):
    """A schedule already has the name."""


class ScheduleNotFoundError(DriftwayError):
    """No schedule has the name."""


class ScheduleOptions(TypedDict, total=False):
    """The keywords of `Schedules.create`."""

    cron: str | None
    """Five fields, as in `30 6 * * MON-FRI`."""
    time_zone: str | None
    """The IANA zone in which `cron` is read. By default, UTC."""
    every: Duration | None
    """An interval, instead of `cron`. The first tick is one interval from now."""
    overlap: Overlap
    """What a tick does while an earlier run is open: `allow` (the default), `skip` or `wait`."""
    missed: Missed
    """Which ticks to run after a time with no live worker: `all` (the default), `latest` or `skip`.
    """
    paused: bool
    queue: str | None
    timeout: Duration | None
    priority: int | None
    """From -100 to 100, and 0 by default. Higher goes first. Activities and children inherit it."""
    limit_key: str | None
    """Groups runs, as by tenant. Each group gets a fair share, and may have limits."""
    attributes: Mapping[str, Given | None] | None
    kwargs: Mapping[str, object] | None
    """Keyword arguments, for an activity that is started as a plain task."""
    message_id: str | None
    """Identifies this call. A repeat with the same name returns the schedule that it created."""
    check_args: bool
    """Raise `PayloadError` if the type has known builds, and none accepts the arguments."""


class Schedule(Struct, frozen=True, kw_only=True):
    """A schedule's settings and its progress."""

    name: str
    type: str
    queue: str | None
    """None means the queue that the workflow declares."""
    cron: str | None
    time_zone: str | None
    every: float | None
    overlap: Overlap
    missed: Missed
    timeout: float | None
    priority: int
    limit_key: str | None
    attributes: dict[str, Value]
    paused: bool
    next_at: datetime | None
    """The next tick. It is in the past while the tick waits for a worker or an earlier run."""
    created_at: datetime
    runs_started: int
    last_run_id: str | None
    """The workflow id of the last run that it started."""
    last_skip_at: datetime | None
    """The last tick that started no run."""
    last_skip_reason: str | None

    @property
    def when(self) -> str:
        """The cron expression or the interval, as text to show."""
        return f"every {in_words(self.every)}" if self.every else f"{self.cron} ({self.time_zone})"


class ScheduleDescription(Schedule, frozen=True, kw_only=True):
    """A schedule, with its workflow's arguments and its next ticks."""

    args: Any
    kwargs: dict[str, Any]
    """The keyword arguments of a plain task."""
    upcoming: list[datetime]
    """The next five ticks."""


def _view(row: ScheduleRow) -> Schedule:
    return Schedule(
        name=row.name,
        type=row.type,
        queue=row.queue,
        cron=row.cron,
        time_zone=row.time_zone,
        every=row.every,
        overlap=row.overlap,
        missed=row.missed,
        timeout=row.timeout,
        priority=row.priority,
        limit_key=row.limit_key,
        attributes=msgspec.json.decode(row.attributes),
        paused=row.due_at is None,
        next_at=row.due_at,
        created_at=row.created_at,
        runs_started=row.started,
        last_run_id=row.last_run,
        last_skip_at=row.last_skip_at,
        last_skip_reason=row.last_skip,
    )


def _check_schedule_name(given: object) -> str:
    name = check_name(given, "schedule name")
    if len(name) > SCHEDULE_NAME_LENGTH:
        raise UsageError(
            f"The schedule name has {len(name)} characters. The limit is {SCHEDULE_NAME_LENGTH}."
        )
    return name


def _attributes(name: str, given: object) -> dict[str, Value]:
    attributes = check_attributes({} if given is None else given)
    if SCHEDULE in attributes:
        raise UsageError(f"A schedule sets the attribute {SCHEDULE!r} itself. Use another name.")
    return changed(attributes, {SCHEDULE: name})


def _id_for(name: str, message_id: str | None) -> str:
    """Return a new UUID or, for a call that may be repeated, the same one each time."""
    if message_id is None:
        return new_id()
    return str(uuid5(NAMESPACE_OID, f"{name}\n{check_name(message_id, 'message id')}"))


def _not_found(name: str) -> ScheduleNotFoundError:
    return ScheduleNotFoundError(f"No schedule is named {name!r}. `dw schedule:list` has them all.")


class Schedules:
    """Create and operate schedules. Get it as `client.schedules`.

    Each tick starts one run, whose id is made of the schedule's name and the tick's time.

    ```python
    await client.schedules.create("report", Report, "sales", cron="0 6 * * *", time_zone="CET")
    await client.schedules.pause("report")
    ```
    """

    def __init__(self, connector: Connector) -> None:
        self._connector = connector

    @overload
    async def create(
        self,
        name: str,
        workflow: Callable[[], Handles[*Ts, Any]],
        /,
        *args: *Ts,
        **options: Unpack[ScheduleOptions],
    ) -> Schedule: ...
    @overload
    async def create(
        self,
        name: str,
        activity: Callable[[*Ts], "Pending[Any]"],
        /,
        *args: *Ts,
        **options: Unpack[ScheduleOptions],
    ) -> Schedule: ...
    @overload
    async def create(
        self, name: str, workflow: str, /, *args: object, **options: Unpack[ScheduleOptions]
    ) -> Schedule: ...
    async def create(self, name: str, workflow: Any, /, *args: Any, **options: Any) -> Schedule:  # type: ignore[misc]
        """Create a schedule. Raises `ScheduleExistsError` if the name is taken."""
        if unknown := options.keys() - ScheduleOptions.__annotations__.keys():
            raise UsageError(
                f"A schedule has no option {min(unknown)!r}. It has: "
                f"{', '.join(ScheduleOptions.__annotations__)}. "
                "Pass the workflow's own arguments by position."
            )
        target = target_of(workflow)
        queue = target.queue(options.get("queue"))
        name = _check_schedule_name(name)
        attributes = _attributes(name, options.get("attributes"))
        data, task = target.encode(args, options.get("kwargs"))
        priority, task = target.priority(options.get("priority"), task)
        start = Start(data, attributes=attributes, task=task)
        database = await self._connector.database()
        if options.get("check_args"):
            await self._connector.connection().known_builds.check_start(target.type, start)
        now = utc_time(await workers.now(database))
        timing = timing_of(options.get("cron"), options.get("time_zone"), options.get("every"), now)
        first = timing.after(now)
        new = NewSchedule(
            id=_id_for(name, options.get("message_id")),
            name=name,
            type=target.type,
            queue=queue,
            timeout=check_timeout(options.get("timeout")),
            attributes=to_text(attributes),
            **asdict(timing),
            overlap=check_policy(options.get("overlap", "allow"), "overlap", Overlap),
            missed=check_policy(options.get("missed", "all"), "missed-tick", Missed),
            due_at=None if options.get("paused") else first,
            priority=priority,
            limit_key=check_limit_key(options.get("limit_key")),
        )
        if not await schedules.create(database, new, await writing.write(database, start)):
            raise ScheduleExistsError(
                f"A schedule is already named {new.name!r}. Use another name, or delete that one."
            )
        return _view(await self._find(name))

    async def describe(self, name: str) -> ScheduleDescription:
        """Return the schedule with its arguments and its next ticks."""
        row, database = await self._find(name), await self._connector.database()
        if (start := await schedules.start_of(database, row)) is None:
            raise _not_found(row.name)
        upcoming = [] if row.due_at is None else [row.due_at]
        while 0 < len(upcoming) < _UPCOMING:
            upcoming.append(row.timing.after(upcoming[-1]))
        call = database.envelope.show(decode_start, start)
        return ScheduleDescription(
            **asdict(_view(row)),
            args=decode_shown(call.args),
            kwargs=decode_shown(call.task.keywords) if call.task and call.task.keywords else {},
            upcoming=upcoming,
        )

    async def pause(self, name: str) -> Schedule:
        """Stop starting runs. Open runs are not affected."""
        await schedules.pause(await self._connector.database(), await self._find(name))
        return _view(await self._find(name))

    async def resume(self, name: str) -> Schedule:
        """Continue from the next tick. Ticks that passed during the pause are dropped."""
        row = await self._find(name)
        await schedules.resume(await self._connector.database(), row, row.timing.after(row.now))
        return _view(await self._find(name))

    async def trigger(self, name: str, *, message_id: str | None = None) -> Run[Any]:
        """Start one run now, even if the schedule is paused or an earlier run is open.

        A repeat with the same `message_id` returns the run that the first call started.
        """
        row, chain = await self._find(name), new_id()
        id = f"{row.name}-{chain if message_id is None else _id_for(row.name, message_id)}"
        notifications = await schedules.trigger(await self._connector.database(), row, chain, id)
        if notifications is None:
            if message_id is None or (await self._find(name)).id != row.id:
                raise _not_found(row.name)
            return Run(self._connector, id, UNTYPED)
        self._connector.connection().notify(notifications)
        return Run(self._connector, id, UNTYPED, chain)

    async def delete(self, name: str) -> None:
        """Delete the schedule. Its runs, open or closed, are kept."""
        await schedules.delete(await self._connector.database(), await self._find(name))

    async def _find(self, name: str) -> ScheduleRow:
        name = _check_schedule_name(name)
        if (row := await schedules.find(await self._connector.database(), name)) is None:
            raise _not_found(name)
        return row

    async def list(self, *, limit: int | None = None, after: str | None = None) -> list[Schedule]:
        """List schedules by name: all of them, or up to `limit` whose names sort `after` one."""
        limit = None if limit is None else check_limit(limit, "schedules")
        after = "" if after is None else _check_schedule_name(after)
        return [
            _view(row)
            for row in await schedules.page(await self._connector.database(), after, limit)
        ]
