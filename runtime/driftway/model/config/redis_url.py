"""Rewriting a Redis URL as providers and other libraries write it, into one that redis-py reads."""

import os
from urllib.parse import parse_qsl, urlencode

from driftway.model.errors import UsageError

_FILES = ("ssl_ca_certs", "ssl_ca_path", "ssl_certfile", "ssl_keyfile")
_PASSED_ON = {
    *_FILES,
    "client_name",
    "db",
    "password",
    "sentinel_password",
    "sentinel_username",
    "ssl_ca_data",
    "ssl_cert_reqs",
    "ssl_check_hostname",
    "ssl_ciphers",
    "ssl_exclude_verify_flags",
    "ssl_include_verify_flags",
    "ssl_min_version",
    "ssl_password",
    "username",
}
# These tune another client's replies, sockets, pool or retries. Driftway manages its own.
_IGNORED_PREFIXES = ("socket_", "retry_", "encoding", "lib_")
_IGNORED = {
    "abortconnect",
    "decode_responses",
    "family",
    "health_check_interval",
    "legacy_responses",
    "max_connections",
    "protocol",
    "timeout",
}
_SWITCH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False}


def _refuse(option: str, cure: str) -> UsageError:
    return UsageError(f"The option {option!r} in DW_REDIS_URL cannot be used. {cure}")


def normalize_redis_url(url: str) -> str:
    """Raises `UsageError`, with the option's name and never its value, for one that cannot work."""
    base, _, query = url.partition("?")
    options = {}
    for written, value in parse_qsl(query):
        name = written.strip().lower()
        if name in ("ssl", "tls"):
            if (wanted := _SWITCH.get(value.strip().lower())) is None:
                raise _refuse(name, "Give true or false.")
            if wanted and not base.startswith(("rediss", "unix")):
                base = base.replace("redis", "rediss", 1)
            if wanted != base.startswith("rediss"):
                raise _refuse(name, "It contradicts the URL's scheme. Remove it.")
        elif name in _PASSED_ON:
            options[name] = value
        elif name not in _IGNORED and not name.startswith(_IGNORED_PREFIXES):
            raise _refuse(name, f"Remove it. The options are: {', '.join(sorted(_PASSED_ON))}.")
    for name, value in options.items():
        if name.startswith("ssl_") and not base.startswith("rediss"):
            raise _refuse(name, "It needs TLS, so start the URL with rediss://")
        if name in _FILES and not os.access(value, os.R_OK):
            raise _refuse(name, "Its file cannot be read. Check the path and its permissions.")
    if "ssl_cert_reqs" in options:  # Celery writes CERT_REQUIRED.
        level = options["ssl_cert_reqs"].strip().lower().removeprefix("cert_")
        if level not in ("required", "optional", "none"):
            raise _refuse("ssl_cert_reqs", "Give required, optional or none.")
        options["ssl_cert_reqs"] = level
    return f"{base}?{urlencode(options, safe='/')}" if options else base
