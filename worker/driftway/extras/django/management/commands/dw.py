"""`manage.py dw`: the `dw` command, with the project's settings and modules."""

import os
import site
import subprocess
import sys
import sysconfig
from argparse import REMAINDER
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from django.core.management.base import BaseCommand, CommandError, CommandParser

from driftway.extras.django import conf
from driftway.model.config.settings import read_environment

_DJANGO_OPTIONS = ("--settings", "--pythonpath")


def _command(args: Sequence[str]) -> list[str]:
    # A new interpreter, because `dw` chooses its hash seed and guards imports before the app loads.
    return [sys.executable, "-P", "-m", "driftway.cli", *args]


def _environment() -> dict[str, str]:
    defaults = conf.variables() | {
        "DW_APP": ",".join(conf.served_modules()),
        "DW_APP_SETUP": "django:setup",
    }
    missing = {name: value for name, value in defaults.items() if not read_environment(name)}
    return {**os.environ, **missing, "PYTHONPATH": os.pathsep.join(_project_folders())}


def _project_folders() -> list[str]:
    """Return what `manage.py` and `--pythonpath` have added to the import path.

    This Python's own folders are left out. They would break another that an activity starts.
    """
    own = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [
        entry
        for entry in sys.path
        if Path(entry).exists() and not any(map(Path(entry).is_relative_to, own))
    ]


def _without_django_options(args: Sequence[str]) -> list[str]:
    """Drop the options that Django has already applied."""
    return [
        arg
        for previous, arg in zip(["", *args], args, strict=False)
        if previous not in _DJANGO_OPTIONS and arg.partition("=")[0] not in _DJANGO_OPTIONS
    ]


class Command(BaseCommand):
    help = "Runs a Driftway command, such as `dw worker`, with this project's settings and apps."
    requires_system_checks = ()

    def run_from_argv(self, argv: list[str]) -> None:
        # Replace this process, so that signals reach the worker and no memory is held twice.
        sys.stdout.flush()
        os.execve(sys.executable, _command(_without_django_options(argv[2:])), _environment())

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("args", nargs=REMAINDER, help="The command and its arguments.")

    def handle(self, *args: str, **options: Any) -> None:
        """Serve `call_command("dw", ...)`, whose process must go on afterwards."""
        done = subprocess.run(
            _command(args), env=_environment(), capture_output=True, text=True, check=False
        )
        self.stdout.write(done.stdout, ending="")
        if done.returncode:
            raise CommandError(done.stderr.strip(), returncode=done.returncode)
        self.stderr.write(done.stderr, ending="")
