"""One run's search attributes. They take no step, so replay never checks them against the code."""

from collections.abc import Mapping

from driftway.model.attributes import Value, changed
from driftway.model.events import AttributesSet


class Attributes:
    """A live turn records whatever the code has set and history lacks.

    So a run that passed the place before the call was added gets its attributes in its next turn.
    """

    def __init__(self, begun_with: Mapping[str, Value]) -> None:
        self.stored = dict(begun_with)
        self._wanted: dict[str, Value | None] = {}

    def set(self, changes: Mapping[str, Value | None]) -> None:
        self._wanted.update(changes)

    def replayed(self, event: AttributesSet) -> None:
        self.stored = changed(self.stored, event.attributes)

    def catch_up(self) -> AttributesSet | None:
        wanted, self._wanted = self._wanted, {}
        # By repr, because True == 1.
        news = {k: v for k, v in wanted.items() if repr(v) != repr(self.stored.get(k))}
        if not news:
            return None
        self.stored = changed(self.stored, news)
        return AttributesSet(news)
