"""`dw schedule:*`: create and manage schedules, which start runs at set times."""

from datetime import datetime
from typing import Annotated, Any
from zoneinfo import ZoneInfo

import typer
from msgspec.json import encode
from typer import Argument, Option

from driftway.cli import arguments, output, reports
from driftway.cli.client_runner import with_client
from driftway.cli.options import (
    Args,
    AsJson,
    Kwargs,
    LimitKey,
    NewAttributes,
    Priority,
    RunQueue,
    RunTimeout,
    WorkflowType,
)
from driftway.client import Client, Schedule, UsageError
from driftway.client.attribute_filters import parse_attributes
from driftway.model.durations import seconds_in
from driftway.process import terminal

commands = typer.Typer()

Name = Annotated[str, Argument(metavar="NAME", help="The schedule's name.")]


def _time(at: datetime, schedule: Schedule) -> str:
    return f"{at.astimezone(ZoneInfo(schedule.time_zone or 'UTC')):%Y-%m-%d %H:%M:%S %Z}"


def _next(schedule: Schedule) -> str:
    return "paused" if schedule.next_at is None else _time(schedule.next_at, schedule)


def _report(done: str, schedule: Schedule, as_json: bool) -> None:
    if as_json:
        output.say_json(encode(schedule))
    else:
        output.say(f"{done} {schedule.name}. Next tick: {_next(schedule)}.")


@commands.command("schedule:create")
def create(
    name: Name,
    type: WorkflowType,
    args: Args = None,
    cron: Annotated[
        str | None, Option(metavar="EXPR", help="Five fields, such as '30 6 * * MON-FRI'.")
    ] = None,
    time_zone: Annotated[
        str | None,
        Option("--time-zone", "--timezone", metavar="ZONE", help="For --cron. By default, UTC."),
    ] = None,
    every: Annotated[
        str | None, Option(metavar="DURATION", help="Seconds, or such as 15min or 12h.")
    ] = None,
    overlap: Annotated[
        str, Option(metavar="POLICY", help="While an earlier run is open: allow, skip or wait.")
    ] = "allow",
    missed: Annotated[
        str, Option(metavar="POLICY", help="Ticks missed during downtime: all, latest or skip.")
    ] = "all",
    paused: Annotated[bool, Option("--paused", help="Start nothing until it is resumed.")] = False,
    queue: RunQueue = None,
    run_timeout: RunTimeout = None,
    priority: Priority = None,
    limit_key: LimitKey = None,
    attribute: NewAttributes = None,
    kwargs: Kwargs = None,
    as_json: AsJson = False,
) -> None:
    """Start a run at each tick of a cron expression or an interval."""
    if args and cron is not None and len(cron.split()) == 1 and "@" not in cron:
        raise UsageError("The cron expression is cut short. Quote it, as in --cron '0 3 * * *'.")
    values = arguments.read_all(args)
    options: dict[str, Any] = {
        "cron": cron,
        "time_zone": time_zone,
        "every": None if every is None else seconds_in(every, bare=True),
        "overlap": overlap,
        "missed": missed,
        "paused": paused,
        "kwargs": arguments.read_keywords(kwargs),
        "check_args": True,
        "queue": queue,
        "timeout": run_timeout,
        "priority": priority,
        "limit_key": limit_key,
        "attributes": parse_attributes(attribute or ()),
    }

    async def work(client: Client) -> None:
        created = await client.schedules.create(name, type, *values, **options)
        _report("Created", created, as_json)
        is_task = any(created.type in worker.activities for worker in await client.admin.workers())
        if not is_task and not await client.admin.definitions(created.type):
            terminal.note(f"No worker has loaded {created.type} yet. Its runs will wait for one.")

    with_client(work)


@commands.command("schedule:list")
def list_schedules(as_json: AsJson = False) -> None:
    """List the schedules by name."""
    found = with_client(lambda client: client.schedules.list())
    if as_json:
        output.say_json(encode(found))
        return
    head = ("NAME", "TYPE", "WHEN", "NEXT TICK", "RUNS", "LAST RUN")
    rows = [
        (
            schedule.name,
            schedule.type,
            schedule.when,
            _next(schedule),
            f"{schedule.runs_started:,}",
            schedule.last_run_id or "-",
        )
        for schedule in found
    ]
    output.say_all(output.table([head, *rows]) if rows else ["No schedules."])


@commands.command("schedule:describe")
def describe(name: Name, as_json: AsJson = False) -> None:
    """Show a schedule, with its arguments and its next ticks."""
    schedule = with_client(lambda client: client.schedules.describe(name))
    if as_json:
        output.say_json(encode(schedule))
        return
    skip = (
        f"{_time(schedule.last_skip_at, schedule)}, because {schedule.last_skip_reason}"
        if schedule.last_skip_at
        else ""
    )
    output.say_all(
        reports.field_lines(
            {
                "Name": [schedule.name],
                "Type": [schedule.type],
                "Arguments": [reports.brief(schedule.args)],
                "Keywords": [reports.brief(schedule.kwargs)] if schedule.kwargs else [],
                "Queue": [schedule.queue],
                "Priority": [str(schedule.priority)] if schedule.priority else [],
                "Limit key": [schedule.limit_key],
                "Attributes": reports.attribute_lines(schedule.attributes),
                "Run timeout": [f"{schedule.timeout:.15g} s"] if schedule.timeout else [],
                "When": [schedule.when],
                "Overlap": [schedule.overlap],
                "Missed ticks": [schedule.missed],
                "Runs started": [f"{schedule.runs_started:,}"],
                "Last run": [schedule.last_run_id],
                "Last skipped": [skip],
                "Next ticks": [_time(at, schedule) for at in schedule.upcoming] or ["paused"],
            }
        )
    )


@commands.command("schedule:pause")
def pause(name: Name, as_json: AsJson = False) -> None:
    """Stop starting runs. Open runs continue."""
    _report("Paused", with_client(lambda client: client.schedules.pause(name)), as_json)


@commands.command("schedule:resume")
def resume(name: Name, as_json: AsJson = False) -> None:
    """Resume from the next tick. Ticks missed during the pause are skipped."""
    _report("Resumed", with_client(lambda client: client.schedules.resume(name)), as_json)


@commands.command("schedule:trigger")
def trigger(name: Name, as_json: AsJson = False) -> None:
    """Start one run now, and print its id."""
    run = with_client(lambda client: client.schedules.trigger(name))
    output.confirm(as_json, run.id, id=run.id)


@commands.command("schedule:delete")
def delete(name: Name, as_json: AsJson = False) -> None:
    """Delete a schedule. Its runs stay."""
    with_client(lambda client: client.schedules.delete(name))
    output.confirm(as_json, f"Deleted {name}.", name=name, deleted=True)
