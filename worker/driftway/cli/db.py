"""`dw db:migrate`, `dw db:prune`, `dw db:retention` and `dw db:plaintext`."""

from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar, cast

import msgspec
import typer
import uvloop
from typer import Argument, Option

from driftway.cli import output
from driftway.cli.options import AsJson
from driftway.client.policies import check_policy
from driftway.model.config.settings import Settings, load_settings
from driftway.model.durations import seconds_in
from driftway.model.errors import UsageError
from driftway.model.names import in_words, trim
from driftway.store import plaintext, schema
from driftway.store.database import Database
from driftway.store.writes import retention, workers

T = TypeVar("T")

commands = typer.Typer()

_PATIENCE_SECONDS = 10
_SHORTEST_POLICY = 60
_PLAINTEXT = {
    "auto": "Plaintext is allowed until a worker with a payload codec starts.",
    "allow": "Plaintext is allowed: a process with no payload codec may write payloads.",
    "refuse": "Plaintext is refused: a process needs a payload codec to write payloads.",
}


async def _with_database(settings: Settings, work: Callable[[Database], Awaitable[T]]) -> T:
    database = Database(settings, patience=_PATIENCE_SECONDS)
    try:
        return await work(database)
    finally:
        await database.close()


async def apply_migrations(settings: Settings) -> list[str]:
    return await _with_database(settings, schema.migrate)


@commands.command("db:migrate")
def migrate(as_json: AsJson = False) -> None:
    """Create the schema, or bring it up to date.

    It is safe to repeat, and while workers run.
    """
    settings = load_settings()
    applied = uvloop.run(apply_migrations(settings))
    if as_json:
        output.say_json(msgspec.json.encode({"namespace": settings.namespace, "applied": applied}))
    else:
        output.say_all(f"Applied {name}." for name in applied)
        output.say(f"The namespace {settings.namespace} is up to date.")


@commands.command("db:prune")
def prune(
    older_than: Annotated[
        str, Option(metavar="DURATION", help="Time since the run closed, such as 30d or 12h.")
    ],
    as_json: AsJson = False,
) -> None:
    """Delete closed runs, with their history, for good.

    It works in small batches, and is safe to interrupt and while workers run.
    """
    seconds = seconds_in(older_than)

    async def work(database: Database) -> int:
        await schema.check(database)
        return await retention.prune(database, seconds)

    count = uvloop.run(_with_database(load_settings(), work))
    if as_json:
        output.say_json(msgspec.json.encode({"deleted": count}))
    else:
        runs = f"{count:,} run{'' if count == 1 else 's'}"
        output.say(f"Deleted {runs} that closed more than {in_words(seconds)} ago.")


@commands.command("db:retention")
def keep_for(
    duration: Annotated[
        str | None, Argument(metavar="[DURATION]", help="Such as 30d, or off to keep them all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show or set how long workers keep closed runs."""
    wanted = None if duration is None or trim(duration).lower() == "off" else seconds_in(duration)
    if wanted is not None and wanted < _SHORTEST_POLICY:
        raise UsageError(
            "Keep closed runs for a minute at least, so that callers can read their results. "
            "To keep them for ever, give off."
        )

    async def work(database: Database) -> float | None:
        await schema.check(database)
        if duration is not None:
            await retention.set_policy(database, wanted)
        return await retention.policy(database)

    seconds = uvloop.run(_with_database(load_settings(), work))
    if as_json:
        output.say_json(msgspec.json.encode({"seconds": seconds}))
    elif seconds is None:
        output.say("Closed runs are kept for ever.")
    else:
        output.say(f"Workers delete runs {in_words(seconds)} after they close.")


@commands.command("db:plaintext")
def plaintext_policy(
    policy: Annotated[
        str | None, Argument(metavar="[POLICY]", help="allow, refuse, or auto as at first.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show or set whether a process with no payload codec may write payloads.

    The first worker with a codec turns auto into refuse, which stops the workers that have none.
    """
    wanted = None if policy is None else check_policy(policy, "plaintext", plaintext.Policy)

    async def work(database: Database) -> tuple[plaintext.Policy, list[str]]:
        await schema.check(database)
        stopped = []
        if wanted is not None:
            await plaintext.set_policy(database, cast(plaintext.Policy, wanted))
            stopped = await workers.evict_without_codec(database)
        return await plaintext.policy(database), stopped

    found, stopped = uvloop.run(_with_database(load_settings(), work))
    if as_json:
        output.say_json(msgspec.json.encode({"policy": found, "stopped_workers": stopped}))
    else:
        output.say(_PLAINTEXT[found])
        output.say_all(f"The worker {name} has no codec, and will stop." for name in stopped)
