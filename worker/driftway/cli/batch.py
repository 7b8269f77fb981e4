"""`dw batch:*`: cancel, signal or repair all the open runs that match a filter."""

import sys
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer
from msgspec.structs import asdict
from typer import Argument, Option

from driftway.cli import arguments, filters, output, reports
from driftway.cli.client_runner import with_client
from driftway.cli.options import Args, AsJson, MessageId, Reason
from driftway.client import Client, DriftwayError, Selection, Tally, UsageError
from driftway.model.names import check_name
from driftway.process import terminal

commands = typer.Typer()

Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only count the runs.")]

_RUNS_SHOWN = 10


def _runs(count: int) -> str:
    return f"{count:,} run{'' if count == 1 else 's'}"


def _confirm_with_user(verb: str, found: Selection) -> None:
    if not sys.stdin.isatty():
        raise UsageError(f"This would {verb} {_runs(found.count)}. To go ahead, add --yes.")
    more = [f"and {found.count - _RUNS_SHOWN:,} more"] if found.count > _RUNS_SHOWN else []
    terminal.note(*reports.run_table(found.runs[:_RUNS_SHOWN]), *more)
    terminal.note(f"{verb.capitalize()} {_runs(found.count)}? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise DriftwayError("That was not a yes, so nothing was done.")


def _apply(
    verb: str,
    act: Callable[[Selection], Awaitable[Tally]],
    criteria: dict[str, Any],
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    async def work(client: Client) -> None:
        found = await client.select(**criteria)
        if dry_run:
            ids = [run.id for run in found.runs]
            sentence = f"This would {verb} {_runs(found.count)}."
            output.confirm(as_json, sentence, matched=found.count, ids=ids)
            return
        if found.count and not yes:
            _confirm_with_user(verb, found)
        counts = await act(found)
        sentence = (
            f"Matched {_runs(found.count)}: {counts.done:,} done, {counts.skipped:,} skipped."
        )
        output.confirm(as_json, sentence, matched=found.count, **asdict(counts))
        if counts.full:
            raise DriftwayError(
                f"{_runs(len(counts.full))}, such as {counts.full[0]}, rejected the signal: "
                "too many unread messages. Start a worker for them, or repair them."
            )

    with_client(work)


@commands.command("batch:cancel")
@filters.filtered
def cancel(
    criteria: dict[str, Any],
    reason: Reason = "",
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Request cancellation of each open run that matches."""
    _apply("cancel", lambda found: found.cancel(reason.strip()), criteria, yes, dry_run, as_json)


@commands.command("batch:signal")
@filters.filtered
def signal(
    criteria: dict[str, Any],
    name: Annotated[str, Argument(metavar="NAME", help="The handler's name.")],
    args: Args = None,
    message_id: MessageId = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Send a signal to each open run that matches."""
    name, values = check_name(name, "signal name"), arguments.read_all(args)

    def act(found: Selection) -> Awaitable[Tally]:
        return found.signal(name, *values, message_id=message_id)

    _apply("signal", act, criteria, yes, dry_run, as_json)


@commands.command("batch:repair")
@filters.filtered
def repair(
    criteria: dict[str, Any], yes: Yes = False, dry_run: DryRun = False, as_json: AsJson = False
) -> None:
    """Retry each blocked run that matches."""
    criteria["status"] = criteria["status"] or "blocked"
    _apply("repair", Selection.repair, criteria, yes, dry_run, as_json)
