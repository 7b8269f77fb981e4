"""`dw rollout:*`: choose which build gets new runs, move open runs, and retire old builds."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Annotated, TypeVar

import typer
from msgspec.json import encode
from typer import Argument, Option

from driftway.cli import output, progress, release_reports
from driftway.cli.client_runner import with_client
from driftway.cli.options import Accept, AppNames, AsJson, Operator, Strict, app_spec
from driftway.model.errors import UsageError
from driftway.model.names import check_queue
from driftway.process import app_loader, hash_seed, terminal

# `driftway.release` imports the engine, so it is imported on use to keep `dw --help` fast.
if TYPE_CHECKING:
    from driftway.release import Policy, Rollouts, Wave

commands = typer.Typer()

T = TypeVar("T")

Marker = Annotated[str, Argument(metavar="MARKER", help="A build's compatibility marker.")]
Queues = Annotated[list[str] | None, Option(metavar="NAME", help="This queue; repeat for more.")]
Force = Annotated[bool, Option("--force", help="Proceed even if the build's workers are missing.")]


def _with_rollouts(operator: str | None, work: Callable[["Rollouts"], Awaitable[T]]) -> T:
    from driftway.release import Rollouts

    return with_client(lambda client: work(Rollouts(client, operator=operator)))


def _show(policies: list["Policy"], as_json: bool) -> None:
    if as_json:
        output.say_json(encode(policies))
    else:
        output.say_all(release_reports.policy_lines(policies) or ["No queue has a policy."])


def _note_if_unknown(marker: str) -> None:
    """Warn if nothing uses this compatibility marker, since it may be misspelt."""
    known = {wave.marker for wave in _with_rollouts(None, lambda r: r.status()) if wave.marker}
    if marker not in known:
        others = ", ".join(sorted(known)) or "none"
        terminal.note(f"No worker and no open run has the marker {marker}. In use: {others}.")


@commands.command("rollout:status")
def status(queue: Queues = None, as_json: AsJson = False) -> None:
    """Show each build's workers and runs, and whether it can be retired."""
    named = {check_queue(name) for name in queue or ()}

    async def work(rollouts: "Rollouts") -> tuple[list["Wave"], list["Policy"]]:
        return await rollouts.status(), await rollouts.policies()

    waves, policies = _with_rollouts(None, work)
    waves = [wave for wave in waves if not named or wave.queue in named]
    policies = [policy for policy in policies if not named or policy.queue in named]
    if as_json:
        output.say_json(encode(waves))
    else:
        output.say_all(release_reports.wave_lines(waves, policies))


@commands.command("rollout:promote")
def promote(
    marker: Marker,
    queue: Queues = None,
    force: Force = False,
    operator: Operator = None,
    as_json: AsJson = False,
) -> None:
    """Send all new runs to a build, by default on every queue that it serves."""
    _show(_with_rollouts(operator, lambda r: r.promote(marker, queues=queue, force=force)), as_json)


@commands.command("rollout:ramp")
def ramp(
    marker: Marker,
    percent: Annotated[str, Argument(metavar="PERCENT", help="From 0 to 100.")],
    queue: Queues = None,
    force: Force = False,
    replace_ramp: Annotated[
        bool, Option("--replace-ramp", help="End another build's ramp, if there is one.")
    ] = False,
    operator: Operator = None,
    as_json: AsJson = False,
) -> None:
    """Send a percentage of new runs to a build, chosen by workflow id."""
    try:
        share = float(percent.strip().removesuffix("%"))
    except ValueError:
        raise UsageError(f"The share is {percent!r}. Give a percentage from 0 to 100.") from None
    changed = _with_rollouts(
        operator,
        lambda r: r.ramp(marker, share, queues=queue, force=force, replace_ramp=replace_ramp),
    )
    _show(changed, as_json)


@commands.command("rollout:rollback")
def rollback(
    change: Annotated[
        int | None,
        Option(metavar="ID", help="The change to undo, from rollout:log. It must be the last."),
    ] = None,
    queue: Queues = None,
    force: Force = False,
    operator: Operator = None,
    as_json: AsJson = False,
) -> None:
    """End the ramp, or else undo the last promotion, by default on the queues last changed."""
    _show(
        _with_rollouts(operator, lambda r: r.rollback(change=change, queues=queue, force=force)),
        as_json,
    )


@commands.command("rollout:clear")
def clear(queue: Queues = None, operator: Operator = None, as_json: AsJson = False) -> None:
    """Remove the rollout policy, so that DW_V2_CURRENT_COMPATIBILITY alone decides.

    By default this applies to every queue.
    """
    _show(_with_rollouts(operator, lambda rollouts: rollouts.clear(queues=queue)), as_json)


@commands.command("rollout:upgrade")
def upgrade(
    app: AppNames,
    previous: Annotated[str, Option("--from", metavar="MARKER", help="The build to move from.")],
    to: Annotated[
        str | None, Option(metavar="MARKER", help="By default, DW_V2_CURRENT_COMPATIBILITY.")
    ] = None,
    queue: Queues = None,
    strict: Strict = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only say what would happen.")] = False,
    accept: Accept = None,
    operator: Operator = None,
    as_json: AsJson = False,
) -> None:
    """Move another build's open runs to this build, each only if it passes the check."""

    hash_seed.adopt("required")  # Before importing the engine, which a restart would repeat.
    from driftway import release

    served = app_loader.load(app_spec(app))
    with progress.bar("Upgrading") as advance:
        done = with_client(
            lambda client: release.upgrade(
                client,
                served,
                from_marker=previous,
                to=to,
                queues=queue or (),
                strict=strict,
                dry_run=dry_run,
                accept=accept or (),
                operator=operator,
                progress=advance,
            )
        )
    if not done.moved and not done.stayed:
        _note_if_unknown(done.previous)
    if as_json:
        output.say_json(encode(done))
    else:
        output.say_all(release_reports.upgrade_lines(done))
    raise typer.Exit(1 if done.stayed else 0)


@commands.command("rollout:retire")
def retire(marker: Marker, operator: Operator = None, as_json: AsJson = False) -> None:
    """Stop giving runs to a build, and delete its streams. Refused while a run needs it."""
    deleted, marker = _with_rollouts(operator, lambda r: r.retire(marker)), marker.strip()
    if not deleted:
        _note_if_unknown(marker)
    if as_json:
        output.say_json(encode({"marker": marker, "retired": True, "streams_deleted": deleted}))
    else:
        output.say(f"Retired {marker}. Workers that serve only it can stop.")


@commands.command("rollout:log")
def log(
    limit: Annotated[int, Option(min=1, max=10**9, metavar="N", help="Changes to show.")] = 20,
    as_json: AsJson = False,
) -> None:
    """Show who changed which rollout, newest first."""
    changes = _with_rollouts(None, lambda rollouts: rollouts.log(limit))
    if as_json:
        output.say_json(encode(changes))
    else:
        output.say_all(release_reports.change_lines(changes))
