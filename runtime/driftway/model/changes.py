"""Change points: the calls of `patched`, `get_version` and `deprecate_patch` in a workflow."""

from collections.abc import Iterable, Mapping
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

    @property
    def is_settled(self) -> bool:
        """Whether only one version is left, so that the call can later be removed."""
        return self.min_supported == self.max_supported


Points = Mapping[str, ChangePoint]
"""Change points, by change id."""


def newest_points(definitions: Iterable[Points]) -> dict[str, ChangePoint]:
    """Merge the change points of several definitions, keeping the highest version of each."""
    points = [point for definition in definitions for point in definition.values()]
    return {p.change_id: p for p in sorted(points, key=lambda point: point.max_supported)}
