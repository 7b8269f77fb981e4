"""What each route does: the same client call as the `dw` command for it.

`Route` reads a handler's signature, and the OpenAPI file has its docstring.
"""

import asyncio
from itertools import starmap

import anyio
from msgspec import Raw

from driftway.api import schemas as s
from driftway.api.event_stream import EventStream, after_seconds
from driftway.api.limits import WAIT_SECONDS
from driftway.api.problems import Problem, problem_of
from driftway.client import Client, Description, Run, RunPage, Schedule, ScheduleDescription
from driftway.client.attribute_filters import parse_attribute_filter
from driftway.client.run import stream_pages
from driftway.model.errors import DriftwayError
from driftway.model.failures import ApplicationError
from driftway.model.ids import new_id
from driftway.model.payloads.notes import without_notes
from driftway.model.stacks import Stack

_EXPLAIN_WAIT_ITEMS = 100


async def start_run(client: Client, body: s.Start, key: str | None) -> s.RunRef:
    """Start a workflow, or an activity as a plain task, durably. A taken id gives 409."""
    options = {"id": key, **body.keywords("type", "args")}
    run = await client.start(body.type, *body.args, message_id=key, check_args=True, **options)
    return s.RunRef(run.id)


async def start_runs(client: Client, body: s.Starts, key: str | None) -> s.StartResults:
    """Start many runs, each of which succeeds or fails by itself."""

    async def start(position: int, run: s.Start) -> s.RunRef | Problem:
        try:
            return await start_run(client, run, key and f"{key}-{position}")
        except DriftwayError as error:
            return problem_of(error)

    return s.StartResults(await asyncio.gather(*starmap(start, enumerate(body.runs))))


async def list_runs(client: Client, query: s.RunFilters) -> RunPage:
    """List the runs that match every filter, the newest first."""
    filters, limit = query.keywords("attribute", "limit"), query.limit
    attributes = parse_attribute_filter(query.attribute)
    runs = await client.list(**filters, attributes=attributes, limit=limit + 1)
    return RunPage(runs[:limit], runs[limit - 1].cursor if len(runs) > limit else None)


async def describe_run(client: Client, id: str, query: s.DescribeOptions) -> Description:
    """Return a run's status, its outcome, what it waits for and its latest events."""
    return await client.run(id).describe(**query.keywords())


async def get_stack(client: Client, id: str, query: s.QueryWait) -> Stack:
    """Return where each of a run's tasks is waiting, with source lines. It needs a live worker."""
    return await client.run(id).stack(timeout=query.timeout)


async def get_blob(client: Client, id: str, blob_id: str) -> s.BlobValue:
    """Return a payload that a run's description shows as `(blob ID, N bytes)`."""
    return s.BlobValue(without_notes(Raw(await client.run(id).blob_json(blob_id))))


async def get_result(client: Client, id: str, query: s.LongPoll) -> s.Completed | s.Running:
    """Wait for a run's result. A run that is blocked, or closed without a result, gives 409."""
    run = client.run(id)
    with anyio.move_on_after(query.timeout):
        return s.Completed(await run.result())
    # A short wait can end before the first read, even if the run has closed or does not exist.
    found = await run.describe(limit=_EXPLAIN_WAIT_ITEMS)
    if found.status != "running":
        with anyio.move_on_after(WAIT_SECONDS):
            return s.Completed(await run.result())
    return s.Running(found.waiting_for)


async def stream_run(
    client: Client, id: str, query: s.StreamOptions, last_event_id: str | None
) -> EventStream:
    """Follow a run's stream as server-sent events. The data of each is one item, as JSON.

    An event named `end` follows the last item. After `timeout`, the response ends without one.
    """
    pages = stream_pages(client.run(id), without_notes, last_event_id or query.after, query.follow)
    return await EventStream.open(pages, after_seconds(query.timeout))


def _recipient(client: Client, id: str, body: s.MessageArguments) -> Run[object]:
    run = client.run(id)
    return run if body.operator is None else run.acting_as(body.logged_as)


async def signal_run(
    client: Client, id: str, name: str, body: s.MessageArguments, key: str | None
) -> s.RunRef:
    """Send a signal. Once this answers, it will reach its handler once and in order."""
    run = _recipient(client, id, body)
    await run.signal(name, *body.args, message_id=key)
    return s.RunRef(run.id)


async def signal_with_start(
    client: Client, id: str, body: s.SignalWithStart, key: str | None
) -> s.RunRef:
    """Signal the open run that has the id, or start a run that receives the signal first."""
    options = body.keywords("type", "args")
    run: Run[object] = await client.signal_with_start(
        body.type, *body.args, id=id, message_id=key, check_args=True, **options
    )
    return s.RunRef(run.id)


async def update_run(
    client: Client,
    id: str,
    name: str,
    body: s.MessageArguments,
    query: s.UpdateOptions,
    key: str | None,
) -> s.Completed | s.PendingUpdate:
    """Send an update, and wait until its handler has returned, or only until it is accepted."""
    run, update_id, update = _recipient(client, id, body), key or new_id(), None
    with anyio.move_on_after(query.timeout):
        update = await run.start_update(name, *body.args, message_id=update_id)
        if query.until == "completed":
            return s.Completed(await update.result())
    return s.PendingUpdate(update_id, accepted=update is not None)


async def get_update_result(
    client: Client, id: str, update_id: str, query: s.UpdateWait
) -> s.Completed | s.Running:
    """Wait for the result of an update that was sent earlier."""
    with anyio.move_on_after(query.timeout):
        return s.Completed(await client.run(id).get_update(update_id).result())
    return s.Running([f"the update {update_id}"])


async def query_run(
    client: Client, id: str, name: str, body: s.Arguments, query: s.QueryWait
) -> s.Completed:
    """Read the state of an open or closed run. It needs a live worker."""
    return s.Completed(await client.run(id).query(name, *body.args, timeout=query.timeout))


async def cancel_run(client: Client, id: str, body: s.Reason) -> s.RunRef:
    """Ask a run to stop. Its code may clean up first."""
    run = client.run(id)
    await run.acting_as(body.logged_as).cancel(body.reason)
    return s.RunRef(run.id)


async def terminate_run(client: Client, id: str, body: s.Reason) -> None:
    """Close a run immediately. None of its code runs, so nothing is undone."""
    await client.run(id).acting_as(body.logged_as).terminate(body.reason)


async def complete_activity(client: Client, body: s.Completion, key: str | None) -> None:
    """Complete an activity by its token."""
    await client.complete_activity(body.token, body.result or None, message_id=key)


async def fail_activity(client: Client, body: s.ActivityFailure, key: str | None) -> None:
    """Fail an activity by its token, with no retry."""
    error = ApplicationError(body.message, type=body.type, details=body.details)
    await client.fail_activity(body.token, error, message_id=key)


async def heartbeat_activity(client: Client, body: s.Heartbeat) -> None:
    """Report that an activity's work goes on. 409 means that the work should stop."""
    await client.heartbeat_activity(body.token, body.progress)


async def create_schedule(client: Client, body: s.NewSchedule, key: str | None) -> Schedule:
    """Create a schedule. A taken name gives 409."""
    options = body.keywords("name", "type", "args")
    return await client.schedules.create(
        body.name, body.type, *body.args, message_id=key, check_args=True, **options
    )


async def list_schedules(client: Client, query: s.SchedulePaging) -> s.SchedulePage:
    """List schedules by name."""
    limit = query.limit
    found = await client.schedules.list(limit=limit + 1, after=query.after)
    return s.SchedulePage(found[:limit], found[limit - 1].name if len(found) > limit else None)


async def describe_schedule(client: Client, name: str) -> ScheduleDescription:
    """Return a schedule with its arguments and its next ticks."""
    return await client.schedules.describe(name)


async def pause_schedule(client: Client, name: str) -> Schedule:
    """Stop starting runs. Open runs are not affected."""
    return await client.schedules.pause(name)


async def resume_schedule(client: Client, name: str) -> Schedule:
    """Continue from the next tick."""
    return await client.schedules.resume(name)


async def trigger_schedule(client: Client, name: str, key: str | None) -> s.RunRef:
    """Start one run now, even if the schedule is paused."""
    return s.RunRef((await client.schedules.trigger(name, message_id=key)).id)


async def delete_schedule(client: Client, name: str) -> None:
    """Delete a schedule. Its runs are kept."""
    await client.schedules.delete(name)
