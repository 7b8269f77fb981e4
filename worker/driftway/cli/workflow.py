"""`dw workflow:*`: start runs, read them, and send them messages."""

import asyncio
import os
from collections.abc import Awaitable
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, TypeVar, cast

import typer
from msgspec.json import encode
from typer import Argument, Option

from driftway.cli import actions, arguments, filters, output, reports
from driftway.cli.client_runner import with_client
from driftway.cli.options import (
    AppNames,
    Args,
    AsJson,
    Kwargs,
    LimitKey,
    MessageId,
    NewAttributes,
    Operator,
    Priority,
    Reason,
    RunQueue,
    RunTimeout,
    WorkflowType,
    app_spec,
)
from driftway.client import Client, DriftwayError, Run, UpdateHandle, UsageError
from driftway.client.attribute_filters import parse_attributes
from driftway.client.client import IfOpen
from driftway.client.run import QUERY_SECONDS, stream_pages
from driftway.client.timeline import timeline
from driftway.model.durations import moment_in, seconds_in
from driftway.model.exports import read_export
from driftway.model.names import check_timeout
from driftway.model.payloads.notes import without_notes
from driftway.model.status import Reuse
from driftway.process import app_loader, terminal

commands = typer.Typer()

T = TypeVar("T")

Id = Annotated[str, Argument(metavar="ID", help="The workflow id.")]
Name = Annotated[str, Argument(metavar="NAME", help="The handler's name.")]
Timeout = Annotated[
    float | None, Option(metavar="SECONDS", help="Stop waiting after this; the run continues.")
]
Generation = Annotated[
    int | None, Option(metavar="N", help="An earlier run of a continue-as-new chain, from 0.")
]

_EXPLAIN_WAIT_ITEMS = 100
_EXPLAIN_WAIT_SECONDS = 2


def _show_value(value: object, as_json: bool) -> None:
    if as_json:
        output.say_json(encode(value))
    else:
        output.say_all(reports.value_lines(value))


async def _note_if_unserved(run: Run[Any], after: float = 0) -> None:
    """Say so if no worker can take the run. A misspelt type would otherwise look like a hang."""
    await asyncio.sleep(after)
    with suppress(DriftwayError):
        found = await run.describe(limit=_EXPLAIN_WAIT_ITEMS)
        if found.waiting_for_compatible_worker:
            terminal.note(f"Run {run.id} is waiting for {'; '.join(found.waiting_for)}.")


async def _wait(run: Run[Any], answer: Awaitable[T]) -> T:
    explaining = asyncio.create_task(_note_if_unserved(run, _EXPLAIN_WAIT_SECONDS))
    try:
        return await answer
    finally:
        explaining.cancel()


@commands.command("workflow:start")
def start(
    type: WorkflowType,
    args: Args = None,
    id: Annotated[
        str | None, Option("--id", metavar="ID", help="The workflow id. By default, a new UUID.")
    ] = None,
    reuse: Annotated[
        str,
        Option(
            metavar="POLICY",
            help="Run an id again after its run has closed: never, if_failed or always.",
        ),
    ] = "never",
    if_open: Annotated[
        str, Option(metavar="POLICY", help="If an open run has the id: refuse, or join that run.")
    ] = "refuse",
    queue: RunQueue = None,
    compatibility: Annotated[
        str | None, Option(metavar="MARKER", help="The build that the run belongs to.")
    ] = None,
    run_timeout: RunTimeout = None,
    priority: Priority = None,
    limit_key: LimitKey = None,
    delay: Annotated[
        str | None, Option(metavar="DURATION", help="Start after this delay, such as 90 or 12h.")
    ] = None,
    at: Annotated[
        str | None, Option(metavar="TIME", help="Start time, such as 2031-05-01T09:00+02:00.")
    ] = None,
    attribute: NewAttributes = None,
    kwargs: Kwargs = None,
    wait: Annotated[bool, Option("--wait", help="Wait, and print the result.")] = False,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Start a run and print its id."""
    if check_timeout(timeout) is not None and not wait:
        raise UsageError("--timeout limits --wait. Add that, or limit the run with --run-timeout.")
    values, keywords = arguments.read_all(args), arguments.read_keywords(kwargs)

    async def work(client: Client) -> None:
        run = await client.start(
            type,
            *values,
            id=id,
            reuse=cast(Reuse, reuse),
            if_open=cast(IfOpen, if_open),
            kwargs=keywords,
            check_args=True,
            queue=queue,
            compatibility=compatibility,
            timeout=run_timeout,
            priority=priority,
            limit_key=limit_key,
            delay=None if delay is None else seconds_in(delay, bare=True),
            at=None if at is None else moment_in(at),
            attributes=parse_attributes(attribute or ()),
        )
        if not wait:
            output.confirm(as_json, run.id, id=run.id)
            await _note_if_unserved(run)
            return
        if id is None:
            terminal.note(f"Started {run.id}.")
        _show_value(await _wait(run, run.result(timeout)), as_json)

    with_client(work)


@commands.command("workflow:list")
@filters.filtered
def list_runs(
    criteria: dict[str, Any],
    limit: Annotated[int, Option(min=1, metavar="N", help="The most runs to print.")] = 100,
    before: Annotated[
        str | None, Option(metavar="CURSOR", help="Continue from the end of the previous page.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List runs, newest first."""
    found = with_client(lambda client: client.list(**criteria, limit=limit + 1, before=before))
    runs = found[:limit]
    if as_json:
        output.say_json(encode(runs))
    else:
        output.say_all(reports.run_table(runs) if runs else ["No runs."])
    if len(found) > limit:
        terminal.note(f"There are more. Raise --limit, or go on with --before {runs[-1].cursor}")


@commands.command("workflow:describe")
def describe(id: Id, generation: Generation = None, as_json: AsJson = False) -> None:
    """Show a run's status, and what it is waiting for."""
    found = with_client(lambda client: client.run(id).describe(generation=generation))
    if as_json:
        output.say_json(encode(found))
    else:
        output.say_all(reports.description_lines(found))


@commands.command("workflow:stack")
def stack(id: Id, timeout: Timeout = QUERY_SECONDS, as_json: AsJson = False) -> None:
    """Show where each of a run's tasks is waiting, with source lines."""
    assert timeout is not None
    found = with_client(lambda client: client.run(id).stack(timeout=timeout))
    if as_json:
        output.say_json(encode(found))
    elif found.tasks or found.block:
        output.say_all(reports.stack_lines(found))
    else:
        output.say(f"Run {id} has no tasks: it has closed, or its code has not started.")


@commands.command("workflow:replay")
def replay(
    id: Annotated[
        str, Argument(metavar="ID", help="The workflow id, or a file from workflow:export.")
    ],
    app: AppNames,
    pdb: Annotated[
        bool, Option("--pdb", help="Open the debugger at the fault, or at --step.")
    ] = False,
    step: Annotated[
        int | None, Option(min=1, metavar="N", help="Stop where the code asks for this step.")
    ] = None,
    side_effects: Annotated[
        bool, Option("--side-effects", help="Let the next turn call side_effect() functions.")
    ] = False,
    generation: Generation = None,
    as_json: AsJson = False,
) -> None:
    """Replay a run with local code, and try its next turn in memory.

    No activity runs, and nothing is written.
    """
    if step is not None and not pdb:
        raise UsageError("--step says where the debugger stops. Add --pdb.")
    is_file = (id.lower().endswith(".json") or os.sep in id) and os.access(id, os.F_OK)
    if is_file and generation is not None:
        raise UsageError("A file holds one generation. Give --generation to workflow:export.")
    served = app_loader.load(app_spec(app), "optional" if is_file else "required")
    from driftway.cli import local_replay  # It imports the engine, which other commands do without.

    if is_file:
        run = read_export(Path(id))
    else:
        run = with_client(lambda client: client.run(id).export(generation=generation))
    raise typer.Exit(local_replay.run_command(run, served, pdb, step, side_effects, as_json))


@commands.command("workflow:history")
def history(id: Id, generation: Generation = None, as_json: AsJson = False) -> None:
    """Show a run's events in order."""
    events = with_client(lambda client: client.run(id).history(generation=generation))
    if as_json:
        output.say_json(b"[%b]" % b",".join([event.to_json() for event in events]))
    else:
        output.say_all(reports.event_table(timeline(events)) if events else ["No events yet."])


@commands.command("workflow:export")
def export(id: Id, generation: Generation = None, as_json: AsJson = True) -> None:
    """Print a run as JSON, to be saved and replayed without a server."""
    found = with_client(lambda client: client.run(id).export(generation=generation))
    output.say_json_parts(found.json_parts())


@commands.command("workflow:blob")
def blob(
    id: Id,
    blob_id: Annotated[str, Argument(metavar="BLOB", help="The id in (blob ID, N bytes).")],
    as_json: AsJson = True,
) -> None:
    """Print the JSON of one of a run's large payloads."""
    output.say_json(with_client(lambda client: client.run(id).blob_json(blob_id)))


@commands.command("workflow:result")
def result(
    id: Id,
    update: Annotated[
        str | None, Option(metavar="MESSAGE_ID", help="Wait for this update's result instead.")
    ] = None,
    timeout: Timeout = None,
    as_json: AsJson = False,
) -> None:
    """Wait for a run to close, and print its result."""

    async def work(client: Client) -> object:
        run = client.run(id)
        awaited = run if update is None else run.get_update(update.strip())
        return await _wait(run, awaited.result(timeout))

    _show_value(with_client(work), as_json)


@commands.command("workflow:stream")
def stream(
    id: Id,
    after: Annotated[
        str | None, Option(metavar="CURSOR", help="Start after the item that has this cursor.")
    ] = None,
    no_follow: Annotated[
        bool, Option("--no-follow", help="Print the items so far, and do not wait for more.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Print what a run emits, one item on each line, until it closes."""

    async def work(client: Client) -> None:
        async for page in stream_pages(client.run(id), without_notes, after, not no_follow):
            if as_json:
                output.say_json(*map(encode, page))
            else:
                output.say_all(map(reports.item_line, page))

    with_client(work)


@commands.command("workflow:signal")
def signal(
    id: Id,
    name: Name,
    args: Args = None,
    message_id: MessageId = None,
    operator: Operator = None,
    as_json: AsJson = False,
) -> None:
    """Send a signal to a run.

    To signal all the runs that match a filter, use `dw batch:signal`.
    """
    values = arguments.read_all(args)
    with_client(
        lambda client: (
            client.run(id).acting_as(operator).signal(name, *values, message_id=message_id)
        )
    )
    output.confirm(as_json, f"Sent {name} to {id}.", id=id, signal=name)


@commands.command("workflow:query")
def query(
    id: Id, name: Name, args: Args = None, timeout: Timeout = QUERY_SECONDS, as_json: AsJson = False
) -> None:
    """Query a run, open or closed, and print the result."""
    assert timeout is not None
    values = arguments.read_all(args)
    answer = with_client(lambda client: client.run(id).query(name, *values, timeout=timeout))
    _show_value(answer, as_json)


@commands.command("workflow:update")
def update(
    id: Id,
    name: Name,
    args: Args = None,
    message_id: MessageId = None,
    accepted: Annotated[
        bool, Option("--accepted", help="Wait only until it is accepted, and print its message id.")
    ] = False,
    timeout: Timeout = None,
    operator: Operator = None,
    as_json: AsJson = False,
) -> None:
    """Send an update to a run, and print its result."""
    values = arguments.read_all(args)

    async def work(client: Client) -> object:
        run = client.run(id).acting_as(operator)
        send = run.start_update if accepted else run.update
        return await _wait(run, send(name, *values, message_id=message_id, timeout=timeout))

    answer = with_client(work)
    if isinstance(answer, UpdateHandle):
        output.confirm(as_json, answer.id, id=id, message_id=answer.id)
    else:
        _show_value(answer, as_json)


@commands.command("workflow:cancel")
def cancel(id: Id, reason: Reason = "", operator: Operator = None, as_json: AsJson = False) -> None:
    """Request cancellation of a run. Its code may clean up first.

    To cancel all the runs that match a filter, use `dw batch:cancel`.
    """
    with_client(lambda client: client.run(id).acting_as(operator).cancel(reason.strip()))
    output.confirm(as_json, f"Asked {id} to cancel.", id=id, cancel_requested=True)


@commands.command("workflow:terminate")
def terminate(
    id: Id, reason: Reason = "", operator: Operator = None, as_json: AsJson = False
) -> None:
    """Close a run now, with no clean-up."""
    with_client(lambda client: client.run(id).acting_as(operator).terminate(reason.strip()))
    output.confirm(as_json, f"Terminated {id}.", id=id, status="terminated")


@commands.command("workflow:repair")
def repair(id: Id, operator: Operator = None, as_json: AsJson = False) -> None:
    """Retry a blocked run.

    To retry all the runs that match a filter, use `dw batch:repair`.
    """
    retried = with_client(lambda client: client.run(id).acting_as(operator).repair())
    sentence = f"The workers will try {id} again." if retried else f"Run {id} is not blocked."
    output.confirm(as_json, sentence, id=id, retried=retried)


actions.add_group(commands, "workflow")
