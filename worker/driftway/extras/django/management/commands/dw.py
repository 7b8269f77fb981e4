"""`manage.py dw`: the `dw` command, with the project's settings and modules."""

import os
import subprocess
import sys
from argparse import REMAINDER
from collections.abc import Sequence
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
    # `manage.py` and `--pythonpath` add folders, from which the project is imported.
    return {**os.environ, **missing, "PYTHONPATH": os.pathsep.join(sys.path)}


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
