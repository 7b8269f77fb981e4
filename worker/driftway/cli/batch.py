"""`dw batch:*`: act on all the runs that match a filter."""

import sys
from collections.abc import Awaitable, Callable
from typing import Annotated, Any

import typer
from typer import Argument, Option

from driftway.cli import actions, arguments, filters, output, reports
from driftway.cli.client_runner import with_client
from driftway.cli.options import Args, AsJson, MessageId, Operator, Reason, RequestId
from driftway.client import Client, DriftwayError, Selection, Tally, UsageError
from driftway.model.names import check_name
from driftway.process import terminal

commands = typer.Typer()

Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only count the runs.")]

Act = Callable[[Selection], Awaitable[Tally]]

_RUNS_SHOWN = 10
_REASONS_SHOWN = 5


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


def _explain(tally: Tally) -> None:
    for why, ids in list(tally.reasons.items())[:_REASONS_SHOWN]:
        terminal.note(f"Skipped {_runs(len(ids))}, such as {ids[0]}: {why}")
    if tally.undone:
        terminal.note(
            f"In {_runs(len(tally.undone))}, such as {tally.undone[0]}, undo or clean-up steps had "
            "already run. `dw workflow:describe` names them."
        )


def _apply(
    verb: str,
    act: Act,
    criteria: dict[str, Any],
    operator: str | None,
    request_id: str | None,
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
        counts = await act(found.acting_as(operator, request_id=request_id))
        sentence = (
            f"Matched {_runs(found.count)}: {counts.done:,} done, {counts.skipped:,} skipped."
        )
        facts = {"done": counts.done, "skipped": counts.skipped, "full": counts.full}
        undone = {"undone": counts.undone} if counts.undone else {}
        output.confirm(as_json, sentence, matched=found.count, **facts, **undone)
        _explain(counts)
        if counts.full:
            raise DriftwayError(
                f"{_runs(len(counts.full))}, such as {counts.full[0]}, rejected the signal: "
                "too many unread messages. Start a worker for them, or repair them."
            )

    with_client(work)


@commands.command("batch:signal")
@filters.filtered
def signal(
    criteria: dict[str, Any],
    name: Annotated[str, Argument(metavar="NAME", help="The handler's name.")],
    args: Args = None,
    message_id: MessageId = None,
    operator: Operator = None,
    request_id: RequestId = None,
    yes: Yes = False,
    dry_run: DryRun = False,
    as_json: AsJson = False,
) -> None:
    """Send a signal to each open run that matches."""
    name, values = check_name(name, "signal name"), arguments.read_all(args)

    def act(found: Selection) -> Awaitable[Tally]:
        return found.signal(name, *values, message_id=message_id)

    _apply("signal", act, criteria, operator, request_id, yes, dry_run, as_json)


def _cancel(reason: Reason = "") -> Act:
    return lambda found: found.cancel(reason.strip())


def _terminate(reason: Reason = "") -> Act:
    return lambda found: found.terminate(reason.strip())


_ONLY_BY_FILTER = (
    actions.Command("workflow", "cancel", _cancel, "cancel"),
    actions.Command("workflow", "terminate", _terminate, "terminate"),
    actions.Command(
        "workflow", "repair", lambda: Selection.repair, "repair", {"status": "blocked"}
    ),
)
"""For one run, these commands have outputs of their own, in `workflow.py`."""


def _by_filter(command: actions.Command) -> Callable[..., None]:
    def run(
        criteria: dict[str, Any],
        operator: Operator = None,
        request_id: RequestId = None,
        yes: Yes = False,
        dry_run: DryRun = False,
        as_json: AsJson = False,
        **own: Any,
    ) -> None:
        for name, default in command.default_filter.items():
            criteria[name] = criteria[name] or default
        act = command.prepare(**own)
        _apply(command.verb, act, criteria, operator, request_id, yes, dry_run, as_json)

    run.__doc__ = f"Do `dw {command.group}:{command.name}` for each run that matches."
    return filters.filtered(actions.with_own_parameters(command, run))


for _command in (*_ONLY_BY_FILTER, *actions.COMMANDS):
    commands.command(_command.batch_name)(_by_filter(_command))
