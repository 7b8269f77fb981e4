"""`dw db:migrate`, `dw db:prune`, `dw db:retention` and `dw db:plaintext`."""

from typing import Annotated, cast

import msgspec
import typer
import uvloop
from typer import Argument, Option

from driftway.cli import output
from driftway.cli.client_runner import with_client
from driftway.cli.options import AsJson
from driftway.client import Client, PlaintextPolicy
from driftway.model.config.settings import Settings, load_settings
from driftway.model.durations import seconds_in
from driftway.model.names import in_words, trim

commands = typer.Typer()

_PLAINTEXT = {
    "auto": "Plaintext is allowed until a worker with a payload codec starts.",
    "allow": "Plaintext is allowed: a process with no payload codec may write payloads.",
    "refuse": "Plaintext is refused: a process needs a payload codec to write payloads.",
}


async def apply_migrations(settings: Settings) -> list[str]:
    async with Client(**settings.keywords()) as client:
        return await client.admin.migrate()


@commands.command("db:migrate")
def migrate(as_json: AsJson = False) -> None:
    """Create the schema, or bring it up to date.

    It is safe to repeat, and safe to run while workers are running.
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
    """Permanently delete closed runs and their history.

    It works in small batches. It is safe to interrupt, and safe to run while workers are running.
    """
    seconds = seconds_in(older_than)
    count = with_client(lambda client: client.admin.prune(seconds))
    if as_json:
        output.say_json(msgspec.json.encode({"deleted": count}))
    else:
        runs = f"{count:,} run{'' if count == 1 else 's'}"
        output.say(f"Deleted {runs} that closed more than {in_words(seconds)} ago.")


@commands.command("db:retention")
def retention_policy(
    duration: Annotated[
        str | None, Argument(metavar="[DURATION]", help="Such as 30d, or off to keep them all.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show or set how long workers keep closed runs."""
    wanted = None if duration is None or trim(duration).lower() == "off" else seconds_in(duration)

    async def work(client: Client) -> float | None:
        if duration is not None:
            await client.admin.set_retention(wanted)
        return await client.admin.retention()

    seconds = with_client(work)
    if as_json:
        output.say_json(msgspec.json.encode({"seconds": seconds}))
    elif seconds is None:
        output.say("Closed runs are kept for ever.")
    else:
        output.say(f"Workers delete runs {in_words(seconds)} after they close.")


@commands.command("db:plaintext")
def plaintext_policy(
    policy: Annotated[
        str | None, Argument(metavar="[POLICY]", help="allow, refuse, or auto (the default).")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show or set whether a process with no payload codec may write payloads.

    The first worker with a codec turns auto into refuse, which stops the workers that have none.
    """

    async def work(client: Client) -> tuple[PlaintextPolicy, list[str]]:
        stopped = []
        if policy is not None:
            stopped = await client.admin.set_plaintext_policy(cast(PlaintextPolicy, policy))
        return await client.admin.plaintext_policy(), stopped

    found, stopped = with_client(work)
    if as_json:
        output.say_json(msgspec.json.encode({"policy": found, "stopped_workers": stopped}))
    else:
        output.say(_PLAINTEXT[found])
        output.say_all(f"The worker {name} has no codec, and will stop." for name in stopped)
