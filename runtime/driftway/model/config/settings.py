"""Loading and validating settings from keyword arguments and environment variables."""

import fcntl
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Final
from urllib.parse import parse_qs, quote

import msgspec
from msgspec import Struct

from driftway.model.config.blob_url import IN_POSTGRES, parse_blob_url
from driftway.model.config.plugins import (
    CodecSetting,
    InterceptorsSetting,
    PasswordSetting,
    load_envelope,
    load_interceptors,
)
from driftway.model.config.postgres_url import parse_postgres_url
from driftway.model.config.redis_url import normalize_redis_url
from driftway.model.envelopes import NO_CODEC, PayloadEnvelope
from driftway.model.errors import UsageError
from driftway.model.interceptors import InterceptorChain
from driftway.model.names import EVERY_MARKER, Duration, check_duration, check_marker, trim

DEV_FILE: Final = Path(".driftway", "dev.json")
DEFAULT_NAMESPACE: Final = "driftway"
_SHORTEST_TTL = 1

_POSTGRES = {"postgresql": "postgresql", "postgres": "postgres"}
_REDIS = {
    "redis": "redis",
    "rediss": "rediss",
    "redis+tls": "rediss",
    "redis+ssl": "rediss",
    "redis+socket": "unix",
    "redis+unix": "unix",
    "unix": "unix",
    "valkey": "redis",
    "valkeys": "rediss",
    "redis+sentinel": "redis+sentinel",
    "rediss+sentinel": "rediss+sentinel",
    "valkey+sentinel": "redis+sentinel",
    "valkeys+sentinel": "rediss+sentinel",
}
# SQLAlchemy's URLs name a driver after the scheme: postgresql+asyncpg://
_URL = re.compile(
    r"(?P<scheme>(?P<base>\w+)(\+\w+)?)://(?P<authority>[^/?#\r\n]*+)(?P<rest>[^\r\n]*)"
)
_HOST = re.compile(r"(\[[\w:.%]+\]|[\w.%~-]*)(:(?P<port>[0-9]{0,5}))?")
_SAFE_IN_LOGIN = "%:!$&'()*+,;="
_QUOTED = re.compile("\"[^\"]*\"|'[^']*'")
_SECONDS = re.compile(r"([-+]?[0-9]*\.?[0-9]+)\.? *(s|secs?|seconds?)?", re.IGNORECASE)


class Settings(Struct, frozen=True, kw_only=True):
    """The validated settings of one client or worker. `load_settings` builds them."""

    database_url: str
    redis_url: str
    database_password_callback: PasswordSetting = None
    """A function, or its `module:name`, that returns the password for each new connection."""
    namespace: str = DEFAULT_NAMESPACE
    compatibility: str | None = None
    supported: tuple[str, ...] = ()
    heartbeat_ttl: float = 30.0
    envelope: PayloadEnvelope = NO_CODEC
    interceptors: InterceptorChain | None = None
    blob_url: str = ""
    """Where the bytes of blobs go. Empty means Postgres."""

    def keywords(self) -> dict[str, Any]:
        """Return the keywords that give another client or worker the same servers and plugins."""
        return {
            "database_url": self.database_url,
            "redis_url": self.redis_url,
            "database_password_callback": self.database_password_callback or "",
            "namespace": self.namespace,
            "blob_url": self.blob_url,
            "payload_codec": "" if self.envelope.codec is None else self.envelope.codec,
            "interceptors": self.interceptors.members if self.interceptors else (),
        }

    def __repr__(self) -> str:
        return f"Settings(namespace={self.namespace!r}, ...)"  # The URLs may hold passwords.

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [("namespace", self.namespace)]  # The inherited method would print the URLs.


def _unquote(text: str | None) -> str | None:
    """Strip white space and quotes: `docker run --env-file` leaves quotes in a value."""
    if not isinstance(text, str | None):
        raise UsageError(f"A setting is {type(text).__name__}, not text. Convert it with str().")
    text = trim(text or "")
    if quoted := _QUOTED.fullmatch(text):
        text = trim(quoted[0][1:-1])
    return text or None


_default_variables: Callable[[], Mapping[str, str]] = dict


def set_default_variables(source: Callable[[], Mapping[str, str]]) -> None:
    """Take the variables that the environment lacks from a framework's settings.

    They stay out of `os.environ`, which error reports show, because they may hold passwords.
    """
    global _default_variables
    _default_variables = source


def read_environment(name: str) -> str | None:
    return _unquote(os.environ.get(name))


def read_variable(name: str) -> str | None:
    return read_environment(name) or _unquote(_default_variables().get(name))


def _url(value: str | None, variable: str, schemes: Mapping[str, str]) -> str:
    """Validate a URL here, because the drivers' own errors quote parts of the password."""
    if value is None:
        raise UsageError(f"{variable} is not set. Set it, or unset both URLs and run `dw dev`.")
    parts = _URL.fullmatch(value)
    scheme = parts and schemes.get(parts["scheme"].lower())
    if parts and not scheme and not re.search("ssl|tls", parts["scheme"], re.IGNORECASE):
        scheme = schemes.get(parts["base"].lower())  # Drop a driver's name, but never TLS.
    if parts is None or scheme is None:
        raise UsageError(
            f"{variable} must be a URL, on one line, that starts with {next(iter(schemes))}://"
        )
    login, at, hosts = parts["authority"].rpartition("@")
    rest = parts["rest"]
    # A '/' or '?' in the password ends the host early, and leaves the real '@' in what follows.
    path, _, options = rest.partition("?")
    cut_short = ":" in parts["authority"] and "@" in path + options.partition("=")[0]
    if cut_short or "#" in rest or not all(map(_is_host, hosts.split(","))):
        raise UsageError(
            f"{variable} has a host or port that cannot be read. Check them, and in a password "
            "write '/' as %2F, '?' as %3F and '#' as %23."
        )
    return (
        f"{scheme}://{quote(login, safe=_SAFE_IN_LOGIN, errors='surrogateescape')}{at}{hosts}{rest}"
    )


def _is_host(text: str) -> bool:
    host = _HOST.fullmatch(text)
    return host is not None and int(host["port"] or 0) <= 65535


def _namespace(value: str) -> str:
    name = value.lower()
    if not re.fullmatch(r"(?!pg_)[a-z0-9_-]{1,63}", name):
        raise UsageError(
            "The namespace (DW_NAMESPACE) cannot name a Postgres schema. "
            "Use up to 63 letters, digits, '_' and '-', not starting with 'pg_'."
        )
    return name


def _markers(value: str | Iterable[str]) -> tuple[str, ...]:
    given = value.split(",") if isinstance(value, str) else value
    names = dict.fromkeys(filter(None, map(_unquote, given)))
    return tuple(name if name == EVERY_MARKER else check_marker(name) for name in names)


def _ttl(value: Duration | None) -> float:
    what = "heartbeat TTL"
    if value is None:
        variable = "DW_V2_COMPATIBILITY_HEARTBEAT_TTL"
        what += f" ({variable})"
        number = _SECONDS.fullmatch(read_variable(variable) or "30")
        if number is None:
            raise UsageError(f"The {what} cannot be read. Give a number of seconds, such as 30.")
        value = float(number[1])
    seconds = check_duration(value, what)
    if seconds < _SHORTEST_TTL:
        raise UsageError(f"The {what} is {seconds} s. Give at least {_SHORTEST_TTL} s.")
    return seconds


def load_markers(
    compatibility: str | None, supported: str | Iterable[str] | None
) -> tuple[str | None, tuple[str, ...]]:
    """Return the build's compatibility marker, and the other markers that it supports.

    An argument that is None is read from its environment variable.
    """
    if compatibility is None:
        compatibility = read_variable("DW_V2_CURRENT_COMPATIBILITY")
    if supported is None:
        supported = read_variable("DW_V2_SUPPORTED_COMPATIBILITIES") or ()
    compatibility = _unquote(compatibility)
    return check_marker(compatibility) if compatibility else None, _markers(supported)


def load_settings(
    *,
    database_url: str | None = None,
    redis_url: str | None = None,
    namespace: str | None = None,
    compatibility: str | None = None,
    supported: str | Iterable[str] | None = None,
    heartbeat_ttl: Duration | None = None,
    payload_codec: CodecSetting = None,
    interceptors: InterceptorsSetting = None,
    database_password_callback: PasswordSetting = None,
    blob_url: str | None = None,
) -> Settings:
    """Load the settings. A keyword overrides its environment variable.

    Pass `compatibility=""` for no compatibility marker.
    """
    database_url = _unquote(database_url) or read_variable("DW_DATABASE_URL")
    redis_url = _unquote(redis_url) or read_variable("DW_REDIS_URL")
    if database_url is None and redis_url is None:
        database_url, redis_url = _dev_servers()
    compatibility, supported = load_markers(compatibility, supported)
    if payload_codec is None:
        payload_codec = read_variable("DW_PAYLOAD_CODEC")
    if interceptors is None:
        interceptors = read_variable("DW_INTERCEPTORS")
    if database_password_callback is None:
        database_password_callback = read_variable("DW_DATABASE_PASSWORD_CALLBACK")
    database_url = _url(database_url, "DW_DATABASE_URL", _POSTGRES)
    parse_postgres_url(database_url)  # Refuse a bad option before anything connects.
    blob_url = (read_variable("DW_BLOB_URL") if blob_url is None else _unquote(blob_url)) or ""
    return Settings(
        database_url=database_url,
        database_password_callback=database_password_callback or None,
        redis_url=normalize_redis_url(_url(redis_url, "DW_REDIS_URL", _REDIS)),
        namespace=_namespace(
            _unquote(namespace) or read_variable("DW_NAMESPACE") or DEFAULT_NAMESPACE
        ),
        compatibility=compatibility,
        supported=supported,
        heartbeat_ttl=_ttl(heartbeat_ttl),
        envelope=load_envelope(payload_codec),
        interceptors=load_interceptors(interceptors),
        blob_url=blob_url if parse_blob_url(blob_url) else "",
    )


class ServerOverrides:
    """Counts the calls of `pointed_at`, so that cached clients notice that the servers changed."""

    changes = 0


@contextmanager
def override_servers(settings: Settings) -> Iterator[None]:
    """Set the environment so that every client in this process uses these servers."""
    names = ("DW_DATABASE_URL", "DW_REDIS_URL", "DW_NAMESPACE", "DW_BLOB_URL")
    before = {name: os.environ[name] for name in names if name in os.environ}
    blob_url = settings.blob_url or IN_POSTGRES
    values = (settings.database_url, settings.redis_url, settings.namespace, blob_url)
    os.environ.update(zip(names, values, strict=True))
    ServerOverrides.changes += 1
    try:
        yield
    finally:
        for name in names:
            os.environ.pop(name, None)
        os.environ.update(before)
        ServerOverrides.changes += 1


def _dev_servers() -> tuple[str, str]:
    """Return the URLs of the `dw dev` that runs in this folder. It holds a lock on the file."""
    try:
        with DEV_FILE.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return msgspec.json.decode(file.read(), type=tuple[str, str])
    except (OSError, msgspec.DecodeError):
        pass
    raise UsageError(
        "No servers are configured. Set DW_DATABASE_URL and DW_REDIS_URL, "
        "or run `dw dev` in this folder."
    )


@contextmanager
def advertise_dev(database_url: str, redis_url: str) -> Iterator[None]:
    """Publish these URLs to commands run in this folder, for as long as this process lives."""
    DEV_FILE.parent.mkdir(exist_ok=True)
    DEV_FILE.unlink(missing_ok=True)
    DEV_FILE.touch(mode=0o600)
    with DEV_FILE.open("wb", buffering=0) as file:
        file.write(msgspec.json.encode((database_url, redis_url)))
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def address_of(url: str) -> str:
    """Return the host and path of a URL, without the parts that may hold a password."""
    address, _, options = url.partition("://")[2].rpartition("@")[2].partition("?")
    if "?" in url.rpartition("@")[0]:
        return "the configured address"  # The '@' may be inside a password option.
    return next(iter(parse_qs(options).get("host", ())), address)
