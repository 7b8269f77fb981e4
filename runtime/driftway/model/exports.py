"""The export file of one run, which is enough to replay it with no server. A stored format."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Final

import msgspec
from msgspec import Struct

from driftway.model.changes import ChangePoint
from driftway.model.contracts import StoredContract
from driftway.model.errors import UsageError
from driftway.model.events import (
    SCHEDULING,
    TASK_FINGERPRINT,
    Delivery,
    Start,
    Turn,
    WorkflowStarted,
)
from driftway.model.status import Status

FORMAT: Final = 1
_HOW_TO_EXPORT = "Write one with `dw workflow:export ID`."


class Export(Struct, frozen=True, kw_only=True):
    format: int
    workflow_id: str
    run_id: str
    type: str
    queue: str
    compatibility: str | None
    status: Status
    fingerprint: str | None
    change_points: Mapping[str, ChangePoint]
    """The change points of the definition that started the run."""
    start: Start | None
    """Set only if the run has not had a turn yet."""
    unread: list[Delivery]
    """The entries in the run's inbox."""
    turns: list[Turn]
    build_change_points: Mapping[str, ChangePoint] = {}
    """The change points that the build named by `compatibility` is known to have."""
    contracts: tuple[StoredContract, ...] = ()
    """The contracts under which the run's data was stored, the first to be loaded first."""

    @property
    def is_task(self) -> bool:
        """Whether it is a plain task or, if it was started by name and has had no turn, may be."""
        return self.fingerprint == TASK_FINGERPRINT or bool(self.start and self.start.task)

    def first_event(self, start: Start, fingerprint: str, is_activity: bool) -> WorkflowStarted:
        """Return the event with which code of this fingerprint would begin the run."""
        return WorkflowStarted(
            self.workflow_id,
            self.run_id,
            self.type,
            self.queue,
            start.args,
            self.compatibility,
            self.fingerprint or fingerprint,
            SCHEDULING,
            headers=start.headers,
            attributes=start.attributes,
            task=start.task_for(is_activity),
        )

    def to_json(self) -> bytes:
        return msgspec.json.encode(self)

    def json_parts(self) -> Iterator[bytes]:
        """Yield JSON that means the same as `to_json`, a turn at a time."""
        fields = msgspec.structs.asdict(self)
        del fields["turns"]
        yield msgspec.json.encode(fields)[:-1] + b',"turns":['
        for number, turn in enumerate(self.turns):
            yield b"," * (number > 0) + msgspec.json.encode(turn)
        yield b"]}"


class _Header(Struct):
    format: int


def read_export(file: Path) -> Export:
    try:
        text = file.read_text("utf-8-sig")
        if (format := msgspec.json.decode(text, type=_Header).format) > FORMAT:
            raise UsageError(f"{file} is in format {format}, which is too new. Upgrade Driftway.")
        return msgspec.json.decode(text, type=Export)
    except UnicodeDecodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8. {_HOW_TO_EXPORT}") from None
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"{file} is not an exported history: {error}. {_HOW_TO_EXPORT}") from None
    except OSError as error:
        raise UsageError(f"{file} cannot be read: {error.strerror}. {_HOW_TO_EXPORT}") from None


def read_exports(path: str | os.PathLike[str]) -> Iterator[Export]:
    """Read one export file, or every `.json` file in a folder and its subfolders."""
    location = Path(path).expanduser()
    if not location.is_dir():
        return iter([read_export(location)])
    files = sorted(
        file
        for file in location.rglob("*")
        if file.suffix.lower() == ".json" and not file.name.startswith(".")
    )
    if not files:
        raise UsageError(f"{location} has no .json file, so nothing was replayed. {_HOW_TO_EXPORT}")
    return map(read_export, files)
