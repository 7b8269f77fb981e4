"""One log for the engine and users' code: JSON lines, or readable text on a terminal."""

import json
import logging
import os
import sys
from collections.abc import MutableMapping
from datetime import UTC, datetime
from enum import StrEnum
from functools import partial
from typing import Any

from driftway.model.log import Entry
from driftway.process.log_filter import install_library_filter
from driftway.process.terminal import indented, printable

EventDict = MutableMapping[str, Any]

_COLOURS = {"debug": "2", "info": "32", "warning": "33"}
_RED = "31"
_LONG_FIELDS = ("stack_info", "exception", "traceback")


class Level(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


def _add_fixed_fields(logger: logging.Logger, method: str, entry: EventDict) -> EventDict:
    """Put the fixed fields first. An `extra` with one of their names gets a trailing underscore."""
    from structlog.stdlib import ExtraAdder

    record: logging.LogRecord = entry["_record"]
    event = entry.pop("event")
    fixed: EventDict = {
        "timestamp": datetime.fromtimestamp(record.created, UTC).isoformat("T", "milliseconds"),
        "level": record.levelname.lower(),
        "logger": record.name,
        "event": record.msg.event if isinstance(record.msg, Entry) else event,
    }
    for name, value in ExtraAdder()(logger, method, {"_record": record}).items():
        if name != "_record":
            entry[f"{name}_" if name in fixed else name] = value
    return {**fixed, **entry}


def _as_json(logger: object, method: str, entry: EventDict) -> str:
    try:
        return json.dumps(entry, default=str, allow_nan=False)
    except (TypeError, ValueError):  # NaN, a cycle, or a key that JSON cannot hold.
        return json.dumps({str(name): str(value) for name, value in entry.items()})


def _as_text(logger: object, method: str, entry: EventDict, *, colour: bool) -> str:
    def paint(text: str, code: str) -> str:
        return f"\x1b[{code}m{printable(text)}\x1b[0m" if colour else printable(text)

    time = datetime.fromisoformat(entry.pop("timestamp")).astimezone()
    level, event = entry.pop("level"), entry.pop("event")
    if entry["logger"] == "driftway":
        del entry["logger"]
    long = [str(text) for name in _LONG_FIELDS if (text := entry.pop(name, None))]
    head = [paint(f"{time:%H:%M:%S}", "2"), paint(f"{level:7}", _COLOURS.get(level, _RED))]
    fields = [paint(f"{name}=", "2") + printable(_quoted(value)) for name, value in entry.items()]
    line = " ".join([*head, printable(event), *fields])
    return "\n".join([line, *(row for text in long for row in indented(text, "    | "))])


def _quoted(value: object) -> str:
    return repr(value) if isinstance(value, str) and (not value or " " in value) else str(value)


def configure(level: Level) -> None:
    """Set up logging. Call it before importing the app, so that its `basicConfig` has no effect."""
    # Imported here, because `dw --help` imports this module and must start quickly.
    from structlog.processors import format_exc_info
    from structlog.stdlib import ProcessorFormatter

    colour = not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    render = partial(_as_text, colour=colour) if sys.stderr.isatty() else _as_json
    handler = logging.StreamHandler()
    handler.setFormatter(
        ProcessorFormatter(
            foreign_pre_chain=[_add_fixed_fields, format_exc_info],
            processors=[ProcessorFormatter.remove_processors_meta, render],
        )
    )
    logging.basicConfig(level=level.upper(), handlers=[handler], force=True)
    # The app's `dictConfig` may raise the root's level, or leave the root with no handler.
    logging.getLogger("driftway").setLevel(level.upper())
    logging.lastResort = handler
    install_library_filter(handler)
    logging.captureWarnings(True)
