"""Settings, from keywords and the environment."""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final
from urllib.parse import parse_qs

import msgspec
from msgspec import Struct

from driftway.model.errors import UsageError
from driftway.model.names import EVERY_MARKER, Duration, check_duration, check_marker

DEV_FILE: Final = Path(".driftway", "dev.json")
DEFAULT_NAMESPACE: Final = "driftway"
_SHORTEST_TTL = 1


class Settings(Struct, frozen=True, kw_only=True):
    database_url: str
    redis_url: str
    namespace: str = DEFAULT_NAMESPACE
    compatibility: str | None = None
    supported: tuple[str, ...] = ()
    heartbeat_ttl: float = 30.0

    def __repr__(self) -> str:
        return f"Settings(namespace={self.namespace!r}, ...)"  # The URLs may hold passwords.


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


def _url(value: str | None, variable: str, schemes: tuple[str, ...]) -> str:
    if value is None:
        raise UsageError(f"{variable} is not set. Set it, or unset both URLs and run `dw dev`.")
    scheme, separator, rest = value.strip().partition("://")
    if not separator or scheme.lower() not in schemes:
        raise UsageError(f"{variable} must be a URL that starts with {schemes[0]}://")
    return f"{scheme.lower()}://{rest}"


def _namespace(value: str) -> str:
    name = value.strip().lower()
    if not re.fullmatch(r"(?!pg_)[a-z0-9_-]{1,63}", name):
        raise UsageError(
            f"The namespace {value!r} cannot name a Postgres schema. "
            "Use up to 63 letters, digits, '_' and '-', not starting with 'pg_'."
        )
    return name


def _markers(value: str | Iterable[str]) -> tuple[str, ...]:
    names = (name.strip() for name in (value.split(",") if isinstance(value, str) else value))
    return tuple(name if name == EVERY_MARKER else check_marker(name) for name in names if name)


def _ttl(value: Duration | None) -> float:
    variable = "DW_V2_COMPATIBILITY_HEARTBEAT_TTL"
    if value is None:
        text = _variable(variable) or "30"
        try:
            value = float(text)
        except ValueError:
            raise UsageError(f"{variable} is {text!r}. Give a number of seconds.") from None
    seconds = check_duration(value, "heartbeat TTL")
    if seconds < _SHORTEST_TTL:
        raise UsageError(f"The heartbeat TTL is {seconds} s. Give at least {_SHORTEST_TTL} s.")
    return seconds


def load_settings(
    *,
    database_url: str | None = None,
    redis_url: str | None = None,
    namespace: str | None = None,
    compatibility: str | None = None,
    supported: str | Iterable[str] | None = None,
    heartbeat_ttl: Duration | None = None,
) -> Settings:
    """Each keyword wins over its variable. `compatibility=""` means no marker."""
    database_url = database_url or _variable("DW_DATABASE_URL")
    redis_url = redis_url or _variable("DW_REDIS_URL")
    if database_url is None and redis_url is None:
        database_url, redis_url = _dev_servers()
    if compatibility is None:
        compatibility = _variable("DW_V2_CURRENT_COMPATIBILITY")
    if supported is None:
        supported = _variable("DW_V2_SUPPORTED_COMPATIBILITIES") or ()
    return Settings(
        database_url=_url(database_url, "DW_DATABASE_URL", ("postgresql", "postgres")),
        redis_url=_url(redis_url, "DW_REDIS_URL", ("redis", "rediss", "unix")),
        namespace=_namespace(namespace or _variable("DW_NAMESPACE") or DEFAULT_NAMESPACE),
        compatibility=check_marker(compatibility) if compatibility else None,
        supported=_markers(supported),
        heartbeat_ttl=_ttl(heartbeat_ttl),
    )


def _dev_servers() -> tuple[str, str]:
    try:
        with DEV_FILE.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return msgspec.json.decode(file.read(), type=tuple[str, str])
    except OSError:
        pass
    raise UsageError(
        "No servers are configured. Set DW_DATABASE_URL and DW_REDIS_URL, "
        "or run `dw dev` in this folder."
    )


@contextmanager
def advertise_dev(database_url: str, redis_url: str) -> Iterator[None]:
    """Let commands in this folder find these servers. The lock dies with this process."""
    DEV_FILE.parent.mkdir(exist_ok=True)
    DEV_FILE.unlink(missing_ok=True)
    DEV_FILE.touch(mode=0o600)
    with DEV_FILE.open("wb", buffering=0) as file:
        file.write(msgspec.json.encode((database_url, redis_url)))
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def address_of(url: str) -> str:
    """Where a URL points, without the parts that may hold a password."""
    place, _, options = url.partition("://")[2].rpartition("@")[2].partition("?")
    if "?" in url.rpartition("@")[0]:
        return "the configured address"  # The '@' may be inside a password option.
    return next(iter(parse_qs(options).get("host", ())), place)
