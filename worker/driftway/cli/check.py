"""`dw check`."""

from pathlib import Path
from typing import Annotated

import typer
from msgspec.json import encode
from typer import Option

from driftway.cli import output, progress
from driftway.cli.options import Accept, AppNames, AsJson, LockFile, Operator, Strict, app_spec
from driftway.model.errors import UsageError
from driftway.process import app_loader, hash_seed

commands = typer.Typer()


@commands.command("check")
def check(
    app: AppNames,
    marker: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Also check this build's runs; repeatable, or '*' for all."),
    ] = None,
    queue: Annotated[
        list[str] | None, Option(metavar="NAME", help="The queues that its workers will be given.")
    ] = None,
    type: Annotated[
        list[str] | None, Option(metavar="NAME", help="Only this workflow's runs.")
    ] = None,
    closed: Annotated[bool, Option("--closed", help="Also check closed runs.")] = False,
    sample: Annotated[
        int | None, Option(min=1, metavar="N", help="Only this many runs, chosen at random.")
    ] = None,
    histories: Annotated[
        Path | None,
        Option(metavar="PATH", help="Replay an exported file, or a folder, with no database."),
    ] = None,
    lock: Annotated[
        bool, Option("--lock", help="Check against driftway.lock, with no database.")
    ] = False,
    lock_file: LockFile = None,
    strict: Strict = False,
    allow_empty: Annotated[
        bool, Option("--allow-empty", help="Pass even if there is no run to replay.")
    ] = False,
    look_ahead: Annotated[
        bool, Option(help="Also drive waiting runs forward in memory, on simulated inputs.")
    ] = True,
    against: Annotated[
        str | None,
        Option(
            metavar="FOLDER_OR_GIT_REF", help="Compare the runs' futures with this old build's."
        ),
    ] = None,
    accept: Accept = None,
    operator: Operator = None,
    as_json: AsJson = False,
) -> None:
    """Replay open runs against a build, to learn whether it is safe to deploy.

    Run it on an older build to learn whether you can roll back. It runs no activity, and writes
    nothing but the log of accepted findings.
    """
    lock = lock or lock_file is not None
    chooses_runs = marker or queue or type or closed or sample or allow_empty
    if lock and (chooses_runs or histories):
        raise UsageError("--lock checks every locked run. Leave out the options that choose runs.")
    if histories is not None and chooses_runs:
        raise UsageError("--histories replays every file. Leave out the options that choose runs.")
    need: hash_seed.SchemaNeed = "offline" if lock else "optional" if histories else "required"
    hash_seed.adopt(need)  # Before importing the engine, which a restart would repeat.
    from driftway import release
    from driftway.cli import release_reports
    from driftway.cli.client_runner import with_client
    from driftway.release.lockfile.format import DEFAULT_PATH

    served = app_loader.load(app_spec(app), need)
    if lock:
        report = release.check_lock(
            served,
            path=lock_file or DEFAULT_PATH,
            strict=strict,
            accept=accept or (),
            operator=operator,
            look_ahead=look_ahead,
            against=against,
        )
    elif histories is not None:
        report = release.check_histories(
            histories,
            served,
            strict=strict,
            accept=accept or (),
            operator=operator,
            look_ahead=look_ahead,
            against=against,
        )
    else:
        with progress.bar("Replaying") as advance:
            report = with_client(
                lambda client: release.check(
                    client,
                    served,
                    markers=",".join(marker or ()),
                    queues=queue,
                    types=type or (),
                    closed=closed,
                    sample=sample,
                    strict=strict,
                    allow_empty=allow_empty,
                    accept=accept or (),
                    operator=operator,
                    look_ahead=look_ahead,
                    against=against,
                    progress=advance,
                )
            )
    if as_json:
        output.say_json(encode(report))
    else:
        output.say_all(release_reports.report_lines(report))
        output.say_all(release_reports.drop_advice(report) if lock else ())
    raise typer.Exit(0 if report.ok else 1)
