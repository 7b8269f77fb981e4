"""One hash seed for each namespace, so that a set of strings has one order on every worker.

Python reads PYTHONHASHSEED only as it starts, so a command that runs workflow code asks Postgres
for the seed and then replaces its own process. The seed is secret, as whoever knows it can send
keys that collide in a dict.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn

from driftway.cli import output
from driftway.model.errors import DriftwayError, UsageError

if TYPE_CHECKING:
    from driftway.model.config.settings import Settings

Need = Literal["migrate", "required", "optional"]
"""With "migrate" a new namespace is created. With "optional" there may be no servers at all."""

_SEED = "PYTHONHASHSEED"
_SOURCE = "DW_HASH_SEED_SOURCE"
"""Beside a seed that is ours and not the user's: a digest of its database and namespace."""
_LOADED = "DW_HASH_SEED_RELOAD"
_FLAGS = re.compile(r"-[bBdEiIOPqRsSuv]+m?")
# -E and -R would have Python ignore the seed. -I is -E, -s and -P together.
_HEEDING_THE_SEED = str.maketrans({"E": "", "R": "", "I": "sP"})


class _Seed(NamedTuple):
    source: str
    value: str


class _Process:
    """Off until `enable`, so that a program that calls a command as a function is not replaced."""

    enabled = False
    running: _Seed | None = None
    """The seed that this process was started with."""
    latest: _Seed | None = None
    prepared = False
    loaded_before = False
    """The process that this one replaced had loaded the app."""


def need_of_worker(migrate: bool | None) -> Need:
    return "required" if migrate is False else "migrate"


def enable() -> None:
    """Take the seed out of the environment, which error reports and subprocesses would copy."""
    if source := os.environ.pop(_SOURCE, None):
        _Process.running = _Process.latest = _Seed(source, os.environ.pop(_SEED, ""))
    _Process.loaded_before = bool(os.environ.pop(_LOADED, None))
    _Process.enabled = not os.environ.get(_SEED, "").strip().isdecimal()


def environment() -> dict[str, str]:
    """For a new process, with the seed if it is known."""
    if (seed := _Process.latest) is None:
        return dict(os.environ)
    return {**os.environ, _SEED: seed.value, _SOURCE: seed.source}


def prepare(need: Need) -> None:
    """Look up the seed. Errors wait until the app is loaded, since it may set the variables."""
    if not _Process.prepared:
        _Process.prepared = True
        with suppress(DriftwayError):
            _look_up(need)


def _has_wrong_seed() -> bool:
    latest, running = _Process.latest, _Process.running
    return latest is not None and (running is None or running.value != latest.value)


def adopt(need: Need) -> None:
    """Start this process again under the namespace's seed, unless it has it already."""
    prepare(need)
    if _has_wrong_seed():
        _restart()


@contextmanager
def loading_app(need: Need) -> Iterator[None]:
    """Load the app under the seed. One that names other servers as it loads is loaded twice."""
    adopt(need)
    yield
    if need != "optional" and not _look_up(need):
        output.note(
            "This role may not read the table `secret`, so a workflow that loops over a set of its "
            "own may seem to diverge. Grant it SELECT on that table."
        )
    if _has_wrong_seed():
        if _Process.loaded_before:
            raise UsageError(
                "The app names another database or namespace each time that it is imported. "
                "Set DW_DATABASE_URL and DW_NAMESPACE before the command starts."
            )
        os.environ[_LOADED] = "1"
        _restart()


def _look_up(need: Need) -> bool:
    """False if this role may not read the secret."""
    # Imported here, since every command loads this module and most need no seed.
    import hashlib
    import hmac

    import uvloop

    from driftway.model.config.settings import load_settings

    if not _Process.enabled:
        return True
    # No codec or interceptors, which would import the user's code.
    settings = load_settings(payload_codec="", interceptors=())
    source = hashlib.sha256(os.fsencode(f"{settings.namespace} {settings.database_url}"))
    if _Process.latest is None or _Process.latest.source != source.hexdigest():
        if (secret := uvloop.run(_read_secret(settings, need))) is None:
            return False
        number = int.from_bytes(hmac.digest(secret, b"hash seed", "sha256"))
        _Process.latest = _Seed(source.hexdigest(), str(1 + number % (2**32 - 1)))  # 0 means off.
    return True


async def _read_secret(settings: "Settings", need: Need) -> bytes | None:
    import asyncpg

    from driftway.store import schema
    from driftway.store.database import STATEMENT_SECONDS, Database
    from driftway.store.writes import async_completion

    database = Database(settings, patience=STATEMENT_SECONDS)
    try:
        with suppress(asyncpg.UndefinedTableError, asyncpg.InvalidSchemaNameError):
            return await async_completion.secret(database)
        await (schema.migrate if need == "migrate" else schema.check)(database)
        return await async_completion.secret(database)
    except asyncpg.InsufficientPrivilegeError:
        await schema.stored_version(database)  # Raises if the role may read nothing at all.
        return None
    finally:
        await database.close()


def _restart() -> NoReturn:
    variables, words, flags = environment(), sys.orig_argv[1:], []
    while _FLAGS.fullmatch(words[0]):
        flags.append(words.pop(0).translate(_HEEDING_THE_SEED))
    if sys.flags.ignore_environment:
        variables = {
            name: value
            for name, value in variables.items()
            if name == _SEED or not name.startswith("PYTHON")
        }
    sys.stdout.flush()
    command = [sys.executable, *(flag for flag in flags if flag != "-"), *words]
    os.execve(sys.executable, command, variables)
