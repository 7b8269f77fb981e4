"""`dw db:migrate`."""

import msgspec
import typer
import uvloop

from driftway.cli import output
from driftway.cli.options import AsJson
from driftway.model.settings import Settings, load_settings
from driftway.store import schema
from driftway.store.database import Database

commands = typer.Typer()

_PATIENCE_SECONDS = 10


async def apply_migrations(settings: Settings) -> list[str]:
    database = Database(settings, patience=_PATIENCE_SECONDS)
    try:
        return await schema.migrate(database)
    finally:
        await database.close()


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
