"""`dw activity:complete`, `dw activity:fail` and `dw activity:heartbeat`."""

from typing import Annotated

import typer
from typer import Argument, Option

from driftway.cli import arguments, output
from driftway.cli.client_runner import with_client
from driftway.model.failures import ApplicationError
from driftway.model.names import check_name

commands = typer.Typer()

Token = Annotated[str, Argument(metavar="TOKEN", help="From current_activity().token().")]
Value = Annotated[
    str | None, Argument(metavar="[JSON]", help="Inline, @path, or - for standard input.")
]
MessageId = Annotated[
    str | None, Option(metavar="ID", help="A repeat with the same id succeeds and does nothing.")
]


def _read(argument: str | None) -> object:
    return None if argument is None else arguments.read_all([argument])[0]


@commands.command("activity:complete")
def complete(token: Token, result: Value = None, message_id: MessageId = None) -> None:
    """Complete an activity by its token (async completion)."""
    value = _read(result)
    with_client(lambda client: client.complete_activity(token, value, message_id=message_id))
    output.say("Completed the activity.")


@commands.command("activity:fail")
def fail(
    token: Token,
    message: Annotated[str, Argument(metavar="MESSAGE")],
    type: Annotated[
        str, Option(metavar="NAME", help="What the workflow sees as error.cause.type.")
    ] = ApplicationError.__name__,
    message_id: MessageId = None,
) -> None:
    """Fail an activity by its token. It is not retried."""
    error = ApplicationError(message, type=check_name(type, "error type"))
    with_client(lambda client: client.fail_activity(token, error, message_id=message_id))
    output.say("Failed the activity.")


@commands.command("activity:heartbeat")
def heartbeat(token: Token, progress: Value = None) -> None:
    """Send a heartbeat for an activity by its token, and save its progress."""
    value = _read(progress)
    with_client(lambda client: client.heartbeat_activity(token, value))
    output.say("Recorded the heartbeat. The activity is still open.")
