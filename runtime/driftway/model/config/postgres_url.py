"""Reading a Postgres URL as providers and other drivers write it, into one URL for each host.

asyncpg sends an option that it does not know to the server, as a setting. So the options of other
drivers are translated, dropped or refused here, and only settings are left for the server to judge.
"""

import os
import ssl
from contextlib import suppress
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlencode

from msgspec import Struct

from driftway.model.errors import UsageError

_MODES = ("disable", "allow", "prefer", "require", "verify-ca", "verify-full")
_MODE_ALIASES = {
    "true": "verify-full",
    "1": "verify-full",
    "false": "disable",
    "0": "disable",
    "no-verify": "require",
}
_TLS_FILES = ("sslrootcert", "sslcert", "sslkey", "sslcrl")
_TLS_OPTIONS = {
    *_TLS_FILES,
    "sslmode",
    "sslpassword",
    "sslnegotiation",
    "ssl_min_protocol_version",
    "ssl_max_protocol_version",
}
# These tune another driver's sockets, pool or statement cache. Driftway manages its own.
_IGNORED_PREFIXES = ("keepalives", "pool_")
_IGNORED = {
    "client_encoding",
    "connection_limit",
    "default_query_exec_mode",
    "fallback_application_name",
    "load_balance_hosts",
    "pgbouncer",
    "prepared_statement_cache_size",
    "preparethreshold",
    "socket_timeout",
    "sslcompression",
    "sslsni",
    "statement_cache_size",
    "supa",
    "tcp_user_timeout",
    "uselibpqcompat",
}
_HARMLESS_VALUES = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "target_session_attrs": ("any", "primary", "read-write"),
}
_USE_TLS = "Remove it, and use sslmode=verify-full to authenticate the server."
_REFUSED = {
    "hostaddr": "Remove it, and give the address as the host.",
    "replication": "Remove it.",
    "require_auth": _USE_TLS,
    "requirepeer": _USE_TLS,
    "requiressl": _USE_TLS,
    "schema": "Remove it. DW_NAMESPACE names Driftway's schema.",
}


class Host(Struct, frozen=True):
    name: str
    url: str
    """For asyncpg. It may hold a password."""

    def __repr__(self) -> str:
        return f"Host({self.name!r})"


class PostgresUrl(Struct, frozen=True):
    hosts: tuple[Host, ...]
    connect_timeout: int | None
    primary_only: bool
    """Whether the URL rules out a read-only server."""


def _refuse(option: str, cure: str) -> UsageError:
    return UsageError(f"The option {option!r} in DW_DATABASE_URL cannot be used. {cure}")


def parse_postgres_url(url: str) -> PostgresUrl:
    """Raises `UsageError`, with the option's name and never its value, for one that cannot work."""
    base, _, query = url.partition("?")
    options = {"application_name": "driftway"}
    for written, value in parse_qsl(query):
        name = written.strip().lower()
        repeated_host = name == "host" and name in options  # As SQLAlchemy lists hosts.
        options[name] = f"{options[name]},{value}" if repeated_host else value
    timeout = options.pop("connect_timeout", "0").strip()
    if not timeout.isdecimal():
        raise _refuse("connect_timeout", "Give a whole number of seconds.")
    primary_only = options.get("target_session_attrs", "any").strip().lower() != "any"
    _settle_tls(options)
    options = {name: value for name, value in options.items() if _is_passed_on(name, value)}
    hosts = _split_hosts(base, options)
    return PostgresUrl(hosts, int(timeout) or None, primary_only or len(hosts) > 1)


def _is_passed_on(name: str, value: str) -> bool:
    if name in _IGNORED or name.startswith(_IGNORED_PREFIXES):
        return False
    if harmless := _HARMLESS_VALUES.get(name):
        if value.strip().lower() not in harmless:
            raise _refuse(name, f"Remove it, or give one of: {', '.join(harmless)}.")
        return False
    if name in _REFUSED:
        raise _refuse(name, _REFUSED[name])
    # The server would refuse it too, but only after a login without the protection it asks for.
    if name.startswith(("ssl", "tls")) and name not in _TLS_OPTIONS:
        raise _refuse(name, "Set up TLS with sslmode, sslrootcert, sslcert and sslkey.")
    return True


def _take_mode(options: dict[str, str], name: str) -> str | None:
    if name not in options:
        return None
    value = options.pop(name).strip().lower().replace("_", "-")
    if (mode := _MODE_ALIASES.get(value, value)) not in _MODES:
        raise _refuse(name, f"Give one of: {', '.join(_MODES)}.")
    return mode


def _settle_tls(options: dict[str, str]) -> None:
    """Rewrite the TLS options so that asyncpg gives at least the protection that they ask for."""
    mode, alias = _take_mode(options, "sslmode"), _take_mode(options, "ssl")
    optional = _MODES[:3]
    if mode and alias and (mode in optional) != (alias in optional):
        raise _refuse("ssl", "It contradicts sslmode. Keep only one of them.")
    mode, root = mode or alias, options.get("sslrootcert")
    if options.get("channel_binding", "").strip().lower() == "require":
        # asyncpg has no channel binding. A verified certificate also keeps out an impostor.
        if mode in optional:
            raise _refuse("channel_binding", _USE_TLS)
        del options["channel_binding"]
        mode = "verify-full"
    if root and mode != "disable":
        if mode in optional:  # asyncpg would not look at the certificate.
            raise _refuse("sslrootcert", f"sslmode={mode} verifies nothing. Use verify-full.")
        if root == "system":  # Anyone can get a public certificate for a name of their own.
            mode = "verify-full"
        elif mode is None and os.environ.get("PGSSLMODE", "prefer") in optional:
            mode = "verify-ca"
    if mode == "verify-full" and (root == "system" or not (root or _has_default_root())):
        if (system := ssl.get_default_verify_paths().cafile) is None:
            raise _refuse("sslrootcert", "This system has no CA bundle. Name the CA's file in it.")
        options["sslrootcert"] = system
    if mode:
        options["sslmode"] = mode
    for name in _TLS_FILES:
        if mode != "disable" and name in options and not os.access(options[name], os.R_OK):
            raise _refuse(name, "Its file cannot be read. Check the path and its permissions.")


def _has_default_root() -> bool:
    if os.environ.get("PGSSLROOTCERT"):
        return True
    with suppress(RuntimeError):  # A container's user may have no home folder.
        return os.access(Path.home() / ".postgresql" / "root.crt", os.R_OK)
    return False


def _split_hosts(base: str, options: dict[str, str]) -> tuple[Host, ...]:
    scheme, _, rest = base.partition("://")
    authority, slash, database = rest.partition("/")
    login, at, listed = authority.rpartition("@")

    def url(host: str, /, **more: str) -> str:
        return f"{scheme}://{login}{at}{host}{slash}{database}?{urlencode(options | more)}"

    if listed:
        return tuple(Host(unquote(host), url(host)) for host in listed.split(","))
    from_environment = "" if "service" in options else os.environ.get("PGHOST", "")
    names = options.get("host", from_environment).split(",")
    if len(names) == 1:
        return (Host(names[0], url("")),)
    ports = options.pop("port", os.environ.get("PGPORT", "")).split(",")
    if len(ports) not in (1, len(names)):
        raise _refuse("port", "Give one port, or one for each host.")
    return tuple(
        Host(f"{name}:{port}" if port else name, url("", host=name, port=port))
        for name, port in zip(names, ports * len(names), strict=False)
    )
