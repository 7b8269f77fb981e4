"""Keep the values of environment variables out of generated histories.

The file has `<env:NAME>` instead, and each check fills in its own value.
"""

import os
import re
from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.model import events as e
from driftway.model.payloads.environment import variables_in
from driftway.release.lockfile.format import LockedBuild

_PLACEHOLDER = re.compile(r"<env:([^<>]+)>")
_JSON_STRING = re.compile(rb'"(?:[^"\\]|\\.)*"')


def with_placeholders(build: LockedBuild, source: str) -> LockedBuild:
    """Replace each value that is neither in the project's source nor in a made-up input."""
    inputs = [i for history in build.histories for i in history.events if isinstance(i, e.Input)]
    public = source + msgspec.json.encode(inputs).decode()

    def hide(text: str) -> str:
        names = {value: name for name, value in reversed(variables_in(text, public).items())}
        if not names:
            return text
        pattern = "|".join(map(re.escape, reversed(names)))
        return re.sub(pattern, lambda found: f"<env:{names[found[0]]}>", text)

    return _rewrite_histories(build, hide)


def with_values(build: LockedBuild) -> LockedBuild:
    def fill(text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: os.environ.get(found[1], found[0]), text)

    return _rewrite_histories(build, fill)


def _rewrite_histories(build: LockedBuild, change: Callable[[str], str]) -> LockedBuild:
    def in_json(found: re.Match[bytes]) -> bytes:
        text = msgspec.json.decode(found[0])
        return found[0] if (new := change(text)) == text else msgspec.json.encode(new)

    def rewrite(value: Any) -> Any:
        match value:
            case str():
                return change(value)
            case Raw():
                return Raw(_JSON_STRING.sub(in_json, bytes(value))) if len(value) else value
            case dict():
                return {key: rewrite(part) for key, part in value.items()}
            case Struct():
                fields = set(value.__struct_fields__) - {"origin"}
                return replace(value, **{name: rewrite(getattr(value, name)) for name in fields})
            case _:
                return value

    histories = (
        replace(h, events=[i if isinstance(i, e.Input) else rewrite(i) for i in h.events])
        for h in build.histories
    )
    return replace(build, histories=tuple(histories))
