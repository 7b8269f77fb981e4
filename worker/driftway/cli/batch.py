"""`dw batch:*`: cancelling, signalling or repairing all the open runs that a filter finds."""

import sys
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer
from msgspec.structs import asdict
from typer import Argument, Option

from driftway.cli import arguments, filters, output, reports
from driftway.cli.calling import with_client
from driftway.cli.options import Args, AsJson, MessageId, Reason
from driftway.client import Client, DriftwayError, Selection, Tally, UsageError
from driftway.model.names import check_name
from driftway.process import terminal

commands = typer.Typer()

Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only count the runs.")]

_SHOWN = 10


def _runs(count: int) -> str:
    return f"{count:,} run{'' if count == 1 else 's'}"


def _ask(verb: str, found: Selection) -> None:
    if not sys.stdin.isatty():
        raise UsageError(f"This would {verb} {_runs(found.count)}. To go ahead, add --yes.")
    more = [f"and {found.count - _SHOWN:,} more"] if found.count > _SHOWN else []
    terminal.note(*reports.run_table(found.runs[:_SHOWN]), *more)
    terminal.note(f"{verb.capitalize()} {_runs(found.count)}? [y/N]")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise DriftwayError("That was not a yes, so nothing was done.")


def _apply(
    verb: str,
    act: Callable[[Selection], Awaitable[Tally]],
    by: dict[str, Any],
    yes: bool,
    dry_run: bool,
    as_json: bool,
) -> None:
    async def work(client: Client) -> None:
        found = await client.select(**by)
        if dry_run:
            ids = [run.id for run in found.runs]
            sentence = f"This would {verb} {_runs(found.count)}."
            output.confirm(as_json, sentence, matched=found.count, ids=ids)
            return
        if found.count and not yes:
            _ask(verb, found)
        tally = await act(found)
        sentence = f"Matched {_runs(found.count)}: {tally.done:,} done, {tally.skipped:,} skipped."
        output.confirm(as_json, sentence, matched=found.count, **asdict(tally))
        if tally.full:
            raise DriftwayError(
                f"{_runs(len(tally.full))}, such as {tally.full[0]}, took no signal, having too "
                "many unread messages. Start or repair a worker for them."
            )

    with_client(work)


@commands.command("batch:cancel")
@filters.filtered
def cancel(
    by: dict[str, Any],
    reason: Reason = "",
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Ask each open run that matches to stop."""
    _apply("cancel", lambda found: found.cancel(reason.strip()), by, yes, dry_run, as_json)


@commands.command("batch:signal")
@filters.filtered
def signal(
    by: dict[str, Any],
    name: Annotated[str, Argument(metavar="NAME", help="The handler's name.")],
    args: Args = None,
    message_id: MessageId = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Send a message to each open run that matches."""
    name, values = check_name(name, "signal name"), arguments.read_all(args)

    def act(found: Selection) -> Awaitable[Tally]:
        return found.signal(name, *values, message_id=message_id)

    _apply("signal", act, by, yes, dry_run, as_json)


@commands.command("batch:repair")
@filters.filtered
def repair(
    by: dict[str, Any], yes: Yes = False, dry_run: DryRun = False, as_json: AsJson = False
) -> None:
    """Have the workers try again each blocked run that matches."""
    by["status"] = by["status"] or "blocked"
    _apply("repair", Selection.repair, by, yes, dry_run, as_json)
