"""One run's search attributes. They take no step, so replay does not match them to history."""

from collections.abc import Mapping

from driftway.model.attributes import Value, changed
from driftway.model.events import AttributesSet


class SearchAttributes:
    """Each live turn records the values that the code has set and that history lacks.

    So if a deploy adds a `set_attributes` call at a point that a run has already passed, the run
    gets those attributes in its next turn.
    """

    def __init__(self, initial: Mapping[str, Value]) -> None:
        self.stored = dict(initial)
        self._wanted: dict[str, Value | None] = {}

    def set(self, changes: Mapping[str, Value | None]) -> None:
        self._wanted.update(changes)

    def apply_recorded(self, event: AttributesSet) -> None:
        self.stored = changed(self.stored, event.attributes)

    def flush(self) -> AttributesSet | None:
        """Return the event that brings history up to date, if one is needed."""
        wanted, self._wanted = self._wanted, {}
        # Compared by repr, because True == 1.
        changes = {k: v for k, v in wanted.items() if repr(v) != repr(self.stored.get(k))}
        if not changes:
            return None
        self.stored = changed(self.stored, changes)
        return AttributesSet(changes)
