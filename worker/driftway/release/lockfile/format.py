"""What `driftway.lock` holds, and how it is read and written. It is a stored format."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Final, Literal

import msgspec
from msgspec import Raw, Struct

from driftway.model.changes import ChangePoint
from driftway.model.contracts import Contract
from driftway.model.errors import UsageError
from driftway.model.events import Event

FORMAT: Final = 1
START_TIME: Final = 1_893_456_000.0
"""When every generated run starts: 2030-01-01."""
DEFAULT_PATH: Final = "driftway.lock"

_WIDTH = 100
_CONFLICT = re.compile(r"^(<{7}|>{7})( |$)", re.MULTILINE)
_RESTORE = "Restore it from version control."
_split = msgspec.json.Decoder(dict[str, Raw] | list[Raw]).decode


class History(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """One generated run: the history named by `after`, plus one turn."""

    id: str
    after: str | None = None
    at: float = 0
    """The turn's time, in seconds since `START_TIME`."""
    closes: bool = False
    """The turn would close the run, so `events` has only its inputs, which are still unread."""
    events: list[Event]


class LockedBuild(Struct, frozen=True, omit_defaults=True, kw_only=True):
    """One version of a workflow, or of an activity that only other services call."""

    kind: Literal["workflow", "activity"]
    name: str
    number: int
    queue: str
    change_points: tuple[ChangePoint, ...] = ()
    """Without their locations, which would change with every edit above them."""
    contract: Contract
    unreached: tuple[str, ...] = ()
    """The source lines of the waits that no history reaches."""
    blocks: tuple[str, ...] = ()
    """The errors that this build raises on made-up values, which real runs may never hold."""
    histories: tuple[History, ...]

    @property
    def label(self) -> str:
        return f"{self.name}@{self.number}"


class Lock(Struct, frozen=True):
    format: int
    builds: tuple[LockedBuild, ...]
    """Sorted by name, and then from oldest to newest."""


class _Header(Struct):
    format: int


def read_lock(file: Path) -> Lock:
    """Read a lock file, or raise `UsageError`."""
    try:
        text = file.read_text("utf-8-sig")
    except FileNotFoundError:
        raise UsageError(
            f"{file} does not exist. Run `dw lock APP` on the code that is deployed, and commit "
            "the file. If it is elsewhere, pass --lock-file."
        ) from None
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. {_RESTORE}") from None
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}.") from None
    if _CONFLICT.search(text):
        raise UsageError(
            f"{file} has a merge conflict. Take the whole file from the branch that is deployed, "
            f"as in `git checkout main -- {file}`, and run `dw lock APP` again."
        )
    try:
        if (format := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            raise UsageError(f"{file} is in format {format}, which is too new. Upgrade Driftway.")
        # Payloads are compared as text, so take out the layout.
        lock = msgspec.json.decode(msgspec.json.format(text, indent=-1), type=Lock)
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{file} is not a lock file: {error}. {_RESTORE}") from None
    if damage := _damage(lock):
        raise UsageError(f"{file} was edited or badly merged: {damage}. {_RESTORE}")
    return lock


def _damage(lock: Lock) -> str | None:
    labels = set()
    for build in lock.builds:
        if (build.kind, build.label) in labels:
            return f"it has {build.label} twice"
        labels.add((build.kind, build.label))
        known: set[str | None] = {None}
        for history in build.histories:
            if history.after not in known:
                return f"{build.label} lacks the history {history.after}"
            if not history.closes:
                known.add(history.id)
    return None


def write_lock(file: Path, lock: Lock) -> None:
    """Replace the file in one step, so that a failure cannot lose the earlier builds."""
    text = _laid_out(Raw(msgspec.json.encode(lock)), "", "") + "\n"
    target = file.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}")
    try:
        draft.write_text(text, "utf-8", newline="\n")
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"{file} cannot be written: {error.strerror}.") from None
    finally:
        draft.unlink(missing_ok=True)


def _laid_out(value: Raw, key: str, indent: str) -> str:
    """Return JSON in which each event, and each other short value, has one line."""
    line = msgspec.json.format(value, indent=0).decode()
    if line[0] not in "[{" or (len(indent) + len(line) <= _WIDTH and key != "events"):
        return line
    parts, inner = _split(value), f"{indent}  "
    lines: Iterable[str]
    if isinstance(parts, dict):
        lines = (
            f"{msgspec.json.encode(name).decode()}: {_laid_out(part, name, inner)}"
            for name, part in parts.items()
        )
        if "events" in parts and "id" in parts:  # A history's short fields share its first line.
            *fields, _ = lines
            return (
                f'{{{", ".join(fields)}, "events": {_laid_out(parts["events"], "events", indent)}}}'
            )
    elif key == "events":
        lines = (msgspec.json.format(part, indent=0).decode() for part in parts)
    else:
        lines = (_laid_out(part, "", inner) for part in parts)
    body = ",\n".join(f"{inner}{text}" for text in lines)
    return f"{line[0]}\n{body}\n{indent}{line[-1]}"
