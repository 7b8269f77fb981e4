"""Change points: the calls of `patched`, `get_version` and `deprecate_patch` in a workflow."""

from typing import Final, Literal

from msgspec import Struct

DEFAULT_VERSION: Final = -1
"""The version of a run that started before the change was made."""

ChangeKind = Literal["get_version", "patched", "deprecate_patch"]


class ChangePoint(Struct, frozen=True):
    """One such call, as found in the source when the workflow loads."""

    change_id: str
    kind: ChangeKind
    min_supported: int
    max_supported: int
    location: str
    """`file:line` of the call."""
    in_flight: bool = False
    """True if the source shows that the call passes `in_flight=True`."""
