"""Render templates, with filters for times, numbers and payloads. Every value is HTML-escaped."""

import hashlib
from datetime import UTC, datetime
from functools import cache
from pathlib import Path
from typing import Any
from zoneinfo import ZoneInfo

import msgspec
from jinja2 import Environment, FileSystemLoader, StrictUndefined
from msgspec import Raw
from starlette.responses import HTMLResponse

from driftway.console.links import link, run_link

STATIC = Path(__file__).with_name("static")

_ONE_LINE_BYTES = 60
_INDENTED_BYTES = 64_000
_SHOWN_CHARACTERS = 3000
_CUT = "\n... cut from "
_UNITS = (("d", 86400), ("h", 3600), ("min", 60), ("s", 1))


def duration(seconds: float) -> str:
    """Format a duration in its two largest units, such as `2 h 5 min`."""
    if seconds < 0.9995:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    if seconds < 10:
        return f"{seconds:.2g} s"
    left, parts = round(seconds), list[str]()
    for unit, size in _UNITS:
        count, left = divmod(left, size)
        if count or parts:
            parts.append(f"{count:,} {unit}" if count else "")
    return " ".join(parts[:2]).strip()


def relative(moment: datetime) -> str:
    seconds = (moment - datetime.now(UTC)).total_seconds()
    if abs(seconds) < 1:
        return "just now"
    span = duration(round(abs(seconds)))
    return f"in {span}" if seconds > 0 else f"{span} ago"


def stamp(moment: datetime, precision: str = "seconds") -> str:
    return moment.isoformat(" ", precision).removesuffix("+00:00")


def local_stamp(moment: datetime, zone: str) -> str:
    return f"{moment.astimezone(ZoneInfo(zone)):%a %Y-%m-%d %H:%M:%S %Z}"


def payload(value: object, *, whole: bool = False) -> str:
    """Format a payload as indented JSON. Unless `whole` is set, truncate a long one."""
    data = memoryview(value if isinstance(value, Raw) else msgspec.json.encode(value))
    if len(data) <= _INDENTED_BYTES:
        text = msgspec.json.format(data, indent=2 if len(data) > _ONE_LINE_BYTES else 0).decode()
    else:
        text = str(data if whole else data[:_INDENTED_BYTES], "utf-8", "ignore")
    if whole or len(text) <= _SHOWN_CHARACTERS:
        return text
    return f"{text[:_SHOWN_CHARACTERS]}{_CUT}{len(data):,} bytes"


def plural(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


@cache
def templates() -> Environment:
    """Return the Jinja environment, with every template compiled so that no request waits."""
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        auto_reload=False,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        duration=duration,
        relative=relative,
        stamp=stamp,
        local_stamp=local_stamp,
        payload=payload,
        is_cut=lambda text: _CUT in text,
        plural=plural,
        number="{:,}".format,
    )
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(STATIC.iterdir())))
    environment.globals.update(link=link, run_link=run_link, assets=digest.hexdigest()[:12])
    for name in environment.list_templates():
        environment.get_template(name)
    return environment


def render(template: str, status: int = 200, /, **context: Any) -> HTMLResponse:
    return HTMLResponse(templates().get_template(template).render(context), status)
