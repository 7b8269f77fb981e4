"""`dw doctor`."""

import typer
import uvloop
from msgspec.json import encode

from driftway.cli import output
from driftway.cli.options import AsJson
from driftway.model.config.settings import load_settings
from driftway.monitoring.doctor import examine
from driftway.process.exit_status import FAILED, UNREACHABLE

commands = typer.Typer()


@commands.command("doctor")
def doctor(as_json: AsJson = False) -> None:
    """Check the servers, the schema and the workers, and say how to fix what is wrong.

    It changes nothing. It exits with 1 if there is a problem, and 3 if a server is unreachable.
    """
    findings = uvloop.run(examine(load_settings()))
    if as_json:
        output.say_json(encode(findings))
    else:
        rows: list[tuple[str, str, str]] = []
        for found in findings:
            rows.append((found.status.upper() if found.cure else "ok", found.check, found.detail))
            if found.cure:
                rows.append(("", "", f"Cure: {found.cure}"))
        output.say_all(output.table(rows))
    verdicts = {found.status for found in findings}
    if "unreachable" in verdicts:
        raise typer.Exit(UNREACHABLE)
    raise typer.Exit(FAILED if "problem" in verdicts else 0)
