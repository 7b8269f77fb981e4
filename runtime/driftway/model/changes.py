"""Change points: the places where a workflow's code asks which version a run is on."""

from typing import Final, Literal

from msgspec import Struct

DEFAULT_VERSION: Final = -1
"""The version of a run that is older than the change."""

ChangeKind = Literal["get_version", "patched", "deprecate_patch"]


class ChangePoint(Struct, frozen=True):
    change_id: str
    kind: ChangeKind
    min_supported: int
    max_supported: int
    location: str
    """`file:line` of the call."""
    in_flight: bool = False
    """The call is known to pass `in_flight=True`."""
