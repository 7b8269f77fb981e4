"""`dw console`."""

from typing import Annotated

import typer
from typer import Option

from driftway.cli.options import LogLevel
from driftway.model.config.settings import load_settings
from driftway.process import logs, service

commands = typer.Typer()


@commands.command("console")
def console(
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any address but loopback needs DW_CONSOLE_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[
        int | None, Option(min=0, max=65535, metavar="N", help="8420 by default; 0 for any.")
    ] = None,
    allow_host: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="A host name that browsers may use; repeat for more."),
    ] = None,
    read_only: Annotated[bool, Option("--read-only", help="Refuse every action.")] = False,
    user_header: Annotated[
        str | None,
        Option(metavar="NAME", help="The header in which a trusted proxy names the user."),
    ] = None,
    log_level: LogLevel = logs.Level.INFO,
) -> None:
    """Serve the web console, and the HTTP API under /api/v1.

    With DW_CONSOLE_TOKEN set, every page asks for that token. Otherwise, open the link that this
    command prints, which signs one browser in. The API always needs a token.
    """
    from driftway.console import DEFAULT_PORT, Access, Console

    logs.configure(log_level)
    access = Access(hosts=allow_host or (), read_only=read_only, user_header=user_header)
    server = Console(
        load_settings(), access, host=host, port=DEFAULT_PORT if port is None else port
    )
    service.serve(server, f"The console is at {server.link}")
