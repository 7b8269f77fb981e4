"""`dw patches`."""

from typing import Annotated

import typer
from msgspec.json import encode
from typer import Option

from driftway.cli import output, progress
from driftway.cli.options import AppNames, AsJson, app_spec
from driftway.process import app_loader, hash_seed

commands = typer.Typer()


@commands.command("patches")
def patches(
    app: AppNames,
    marker: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Count only this build's runs and workers; repeat for more."),
    ] = None,
    closed: Annotated[bool, Option(help="Also count closed runs, which queries replay.")] = True,
    apply: Annotated[
        bool, Option("--apply", help="Make the safe edits, if the edited code passes the check.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Show the runs on each version of each change, and the next safe edit."""
    hash_seed.adopt("required")  # Before importing the engine, which a restart would repeat.
    from driftway import release
    from driftway.cli import release_reports
    from driftway.cli.client_runner import with_client

    served, markers = app_loader.load(app_spec(app)), ",".join(marker or "*")
    if apply:
        with progress.bar("Replaying") as advance:
            result = with_client(
                lambda client: release.apply_patches(
                    client, app_spec(app), markers=markers, closed=closed, progress=advance
                )
            )
        if as_json:
            output.say_json(encode(result))
        else:
            output.say_all(release_reports.applied_lines(result))
        raise typer.Exit(1 if result.rejected or result.manual else 0)
    with progress.bar("Replaying") as advance:
        found = with_client(
            lambda client: release.patches(
                client, served, markers=markers, closed=closed, progress=advance
            )
        )
    if as_json:
        output.say_json(encode(found))
    else:
        output.say_all(release_reports.patch_lines(found) if found else ["No change points."])
