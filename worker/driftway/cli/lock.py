"""`dw lock`."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from msgspec.json import encode
from typer import Option

from driftway.cli import output, release_reports
from driftway.cli.options import Accept, AppNames, AsJson, LockFile, Operator, app_spec
from driftway.process import app_loader, hash_seed

if TYPE_CHECKING:
    from driftway.release import Locked

commands = typer.Typer()


@commands.command("lock")
def lock(
    app: AppNames,
    lock_file: LockFile = None,
    drop: Annotated[
        list[str] | None,
        Option(metavar="BUILD", help="Remove a build with no open runs left, such as Order@1."),
    ] = None,
    accept: Accept = None,
    operator: Operator = None,
    as_json: AsJson = False,
) -> None:
    """Write driftway.lock, so that `dw check --lock` can check builds with no database.

    It needs no server and runs no activity. It refuses code that breaks a build in the file.
    """
    hash_seed.adopt("offline")  # Before importing the engine, which a restart would repeat.
    from driftway import release
    from driftway.release.lockfile.format import DEFAULT_PATH

    served, path = app_loader.load(app_spec(app), "offline"), lock_file or Path(DEFAULT_PATH)
    locked = release.lock(
        served, path=path, drop=drop or (), accept=accept or (), operator=operator
    )
    if as_json:
        output.say_json(encode(locked))
    else:
        output.say_all(_lines(locked, path))
    raise typer.Exit(0 if locked.ok else 1)


def _lines(locked: Locked, path: Path) -> Iterator[str]:
    yield from release_reports.finding_lines(locked.report.findings)
    if not locked.ok:
        yield f"Refused: this code breaks runs of a locked build, so {path} is unchanged."
        yield from release_reports.drop_advice(locked.report)
        return
    for wait in locked.unreached:
        yield f"Not reached in {wait.workflow}, at {wait.location}: {wait.source}"
    for block in locked.blocks:
        yield f"Made-up values block {block}"
    sizes = (
        f"{name} ({n:,} histor{'y' if n == 1 else 'ies'})" for name, n in locked.builds.items()
    )
    yield f"{f'Wrote {path}' if locked.changed else f'{path} is up to date'}: {', '.join(sizes)}."
