"""One hash seed for each namespace, so that a set of strings has the same order on every worker.

Python reads PYTHONHASHSEED only at start-up, so a command that runs workflow code reads the seed
from Postgres and then re-executes itself. The seed is secret, because anyone who knows it can send
keys that collide in a dict.
"""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn

from driftway.model.errors import DriftwayError, UsageError
from driftway.process import terminal

if TYPE_CHECKING:
    from driftway.model.config.settings import Settings

SchemaNeed = Literal["migrate", "required", "optional", "offline"]
"""What a command needs of the namespace. "migrate" creates it, and "optional" needs no servers.

"offline" never connects, and uses the same seed on every machine.
"""

_SEED_VARIABLE = "PYTHONHASHSEED"
_SOURCE_VARIABLE = "DW_HASH_SEED_SOURCE"
"""Set with a seed that we chose, and not the user: a digest of its database and namespace."""
_LOADED_VARIABLE = "DW_HASH_SEED_RELOAD"
_FLAGS = re.compile(r"-[bBdEiIOPqRsSuv]+m?")
# -E and -R would have Python ignore the seed. -I is -E, -s and -P together.
_FLAG_REPLACEMENTS = str.maketrans({"E": "", "R": "", "I": "sP"})


class _Seed(NamedTuple):
    source: str
    value: str


_OFFLINE = _Seed("offline", "1")


class _State:
    """This process's seed state.

    Nothing happens until `enable`, so a program that calls a command as a function is never
    re-executed.
    """

    is_command = False
    enabled = False
    """Whether the process takes the namespace's seed, because the user has not chosen one."""
    running: _Seed | None = None
    """The seed that this process was started with."""
    latest: _Seed | None = None
    prepared = False
    loaded_before = False
    """Whether this process had loaded the app before it re-executed itself."""


def worker_need(migrate: bool | None) -> SchemaNeed:
    return "required" if migrate is False else "migrate"


def enable() -> None:
    """Turn seeding on, and remove the seed from the environment.

    Error reports and subprocesses would otherwise copy it.
    """
    if source := os.environ.pop(_SOURCE_VARIABLE, None):
        _State.running = _State.latest = _Seed(source, os.environ.pop(_SEED_VARIABLE, ""))
    _State.loaded_before = bool(os.environ.pop(_LOADED_VARIABLE, None))
    _State.is_command = True
    _State.enabled = not os.environ.get(_SEED_VARIABLE, "").strip().isdecimal()


def environment() -> dict[str, str]:
    """Return the environment for a new process, with the seed if it is known."""
    if (seed := _State.latest) is None:
        return dict(os.environ)
    return {**os.environ, _SEED_VARIABLE: seed.value, _SOURCE_VARIABLE: seed.source}


def prepare(need: SchemaNeed) -> None:
    """Look up the seed. Errors are deferred until the app has loaded, as it may set the URLs."""
    if not _State.prepared:
        _State.prepared = True
        with suppress(DriftwayError):
            _look_up(need)


def _has_wrong_seed() -> bool:
    latest, running = _State.latest, _State.running
    return latest is not None and (running is None or running.value != latest.value)


def adopt(need: SchemaNeed) -> None:
    """Re-execute this process with the namespace's seed, unless it already has it."""
    prepare(need)
    if _has_wrong_seed():
        _restart()


@contextmanager
def loading_app(need: SchemaNeed) -> Iterator[None]:
    """Wrap the app's import so that it happens with the right seed.

    An app that points at other servers as it is imported causes a restart, and so loads twice.
    """
    adopt(need)
    yield
    if need != "optional" and not _look_up(need):
        terminal.note(
            "This role may not read the table `secret`, so a workflow that loops over a set of its "
            "own may seem to diverge. Grant it SELECT on that table."
        )
    if _has_wrong_seed():
        if _State.loaded_before:
            raise UsageError(
                "The app names another database or namespace each time that it is imported. "
                "Set DW_DATABASE_URL and DW_NAMESPACE before the command starts."
            )
        os.environ[_LOADED_VARIABLE] = "1"
        _restart()


def _look_up(need: SchemaNeed) -> bool:
    """Fetch the seed for the current settings. Return False if this role may not read it."""
    # Imported here, because `dw --help` imports this module and must start quickly.
    import hashlib
    import hmac

    import uvloop

    from driftway.model.config.settings import load_settings

    if need == "offline" and _State.is_command:
        _State.latest = _OFFLINE
    if need == "offline" or not _State.enabled:
        return True
    # Leave out the codec and the interceptors, which would import the user's code.
    settings = load_settings(payload_codec="", interceptors=())
    source = hashlib.sha256(os.fsencode(f"{settings.namespace} {settings.database_url}"))
    if _State.latest is None or _State.latest.source != source.hexdigest():
        if (secret := uvloop.run(_read_secret(settings, need))) is None:
            return False
        number = int.from_bytes(hmac.digest(secret, b"hash seed", "sha256"))
        # A seed of 0 would turn randomisation off.
        _State.latest = _Seed(source.hexdigest(), str(1 + number % (2**32 - 1)))
    return True


async def _read_secret(settings: "Settings", need: SchemaNeed) -> bytes | None:
    import asyncpg

    from driftway.store import schema
    from driftway.store.database import STATEMENT_SECONDS, Database
    from driftway.store.writes import async_completion

    database = Database(settings, retry_seconds=STATEMENT_SECONDS)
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
    variables, arguments, flags = environment(), sys.orig_argv[1:], []
    while _FLAGS.fullmatch(arguments[0]):
        flags.append(arguments.pop(0).translate(_FLAG_REPLACEMENTS))
    if sys.flags.ignore_environment:
        variables = {
            name: value
            for name, value in variables.items()
            if name == _SEED_VARIABLE or not name.startswith("PYTHON")
        }
    sys.stdout.flush()
    command = [sys.executable, *(flag for flag in flags if flag != "-"), *arguments]
    os.execve(sys.executable, command, variables)
