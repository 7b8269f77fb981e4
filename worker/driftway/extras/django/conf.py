"""Reads the `DRIFTWAY` setting, and finds the modules that a Django project serves."""

import difflib
from collections.abc import Mapping
from typing import Any, Final
from urllib.parse import quote, urlencode

from django.apps import apps
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import module_has_submodule

from driftway.model.config.settings import Settings, read_environment

_VARIABLES: Final = {
    "DATABASE_URL": "DW_DATABASE_URL",
    "DATABASE_PASSWORD_CALLBACK": "DW_DATABASE_PASSWORD_CALLBACK",
    "REDIS_URL": "DW_REDIS_URL",
    "NAMESPACE": "DW_NAMESPACE",
    "BLOB_URL": "DW_BLOB_URL",
    "PAYLOAD_CODEC": "DW_PAYLOAD_CODEC",
    "PAYLOAD_KEYS": "DW_PAYLOAD_KEYS",
    "INTERCEPTORS": "DW_INTERCEPTORS",
    "COMPATIBILITY": "DW_V2_CURRENT_COMPATIBILITY",
    "SUPPORTED": "DW_V2_SUPPORTED_COMPATIBILITIES",
    "HEARTBEAT_TTL": "DW_V2_COMPATIBILITY_HEARTBEAT_TTL",
}
_KEYS: Final = (*_VARIABLES, "DATABASE", "MODULES")
_DISCOVERED: Final = ("workflows", "activities", "tasks")
_TASKS_MODULE: Final = "driftway.extras.django.tasks"
# The others configure Django's own sessions or driver, such as `options` and `pool`.
_CONNECTION_OPTIONS: Final = (
    "sslmode",
    "sslrootcert",
    "sslcert",
    "sslkey",
    "sslpassword",
    "sslcrl",
    "passfile",
    "service",
    "target_session_attrs",
    "connect_timeout",
)


def _options() -> dict[str, str]:
    """Return the options that are set, each as the text that its variable would hold."""
    given = getattr(settings, "DRIFTWAY", {})
    if not isinstance(given, Mapping):
        raise ImproperlyConfigured(f"DRIFTWAY is {type(given).__name__}. Give a dict.")
    for key in given.keys() - set(_KEYS):
        nearest = difflib.get_close_matches(str(key).upper(), _KEYS, n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else f"It takes: {', '.join(_KEYS)}."
        raise ImproperlyConfigured(f"DRIFTWAY has no option {key!r}. {hint}")
    return {key: text for key, value in given.items() if (text := _text(key, value))}


def _text(key: str, value: object) -> str:
    if isinstance(value, list | tuple):
        return ",".join(_text(key, item) for item in value)
    if not isinstance(value, str | int | float | None):
        raise ImproperlyConfigured(
            f"DRIFTWAY[{key!r}] is {type(value).__name__}. Give text, because it is passed to "
            'other processes. Name an object as "module:name".'
        )
    return "" if value is None else str(value).strip()


def database_alias() -> str:
    """Return the key in `DATABASES` of the database that holds the runs."""
    alias = _options().get("DATABASE", DEFAULT_DB_ALIAS)
    if alias not in connections.settings:
        raise ImproperlyConfigured(
            f"DRIFTWAY['DATABASE'] is {alias!r}, which is not in DATABASES. "
            f"Name one of: {', '.join(connections.settings)}."
        )
    return alias


def database_url() -> str | None:
    """Return that database's URL, or None if it is not on Postgres."""
    connection = connections[database_alias()]
    if connection.vendor != "postgresql":
        return None
    database: dict[str, Any] = connection.settings_dict

    def escaped(key: str) -> str:
        return quote(str(database[key] or ""), safe="")

    login = f"{escaped('USER')}:{escaped('PASSWORD')}" if database["PASSWORD"] else escaped("USER")
    query = {key: value for key, value in database["OPTIONS"].items() if key in _CONNECTION_OPTIONS}
    # As options, because a host may be a socket's folder or a list, and may be left out.
    query |= {key.lower(): database[key] for key in ("HOST", "PORT") if database[key]}
    address = f"{login}@" if login else ""
    return f"postgresql://{address}/{escaped('NAME')}?{urlencode(query, quote_via=quote)}"


def holds_runs(client: Settings) -> bool:
    """Return whether that database is known to be the one that this client uses."""
    return "DATABASE" in _options() or client.database_url == database_url()


def variables() -> dict[str, str]:
    """Return the `DW_` variables that the settings stand for. The environment overrides them."""
    options = _options()
    found = {name: options[key] for key, name in _VARIABLES.items() if key in options}
    if "PAYLOAD_KEYS" in options:
        found.setdefault("DW_PAYLOAD_CODEC", "driftway.extras.encryption:Encryption")
    url = database_url()
    # With no Redis, leave out the database too, so that the servers of `dw dev` are found.
    if url is not None and ("REDIS_URL" in options or read_environment("DW_REDIS_URL")):
        found.setdefault("DW_DATABASE_URL", url)
    return found


def served_modules() -> list[str]:
    """Return the modules of installed apps that may have workflows and activities."""
    found = [
        f"{app.name}.{name}"
        for app in apps.get_app_configs()
        for name in _DISCOVERED
        if app.label != "driftway" and module_has_submodule(app.module, name)
    ]
    found += filter(None, _options().get("MODULES", "").split(","))
    backends = getattr(settings, "TASKS", {}).values()
    if any(backend.get("BACKEND", "").startswith(f"{_TASKS_MODULE}.") for backend in backends):
        found.append("driftway.extras.django.task_activities")
    return list(dict.fromkeys(found))
