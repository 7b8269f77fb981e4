"""Sending a large statement's texts ahead of it, in pieces.

The driver holds several copies of a statement while it sends it. For a turn of 150 MB, that would
be more memory than a worker has.
"""

from collections.abc import Iterator

from driftway.model.limits import MIB

STAGE = "INSERT INTO driftway.staged_texts (name, n, piece) VALUES ($1, $2, $3)"
CLEAR = "DELETE FROM driftway.staged_texts WHERE xact = pg_current_xact_id()"

PIECE_CHARACTERS = MIB
_SLOWEST_CHARACTERS_PER_SECOND = 2 * MIB


class StagedTexts:
    """The texts for one statement. `Database` sends them in that statement's transaction."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def add(self, name: str, text: str) -> str:
        """Return the argument to pass in the text's place. The routine calls `unstage` on it."""
        self._texts[name] = text
        return ""

    @property
    def extra_seconds(self) -> float:
        """How much longer than usual the statement may take."""
        return sum(map(len, self._texts.values())) / _SLOWEST_CHARACTERS_PER_SECOND

    def pieces(self) -> Iterator[tuple[str, int, str]]:
        for name, text in self._texts.items():
            for n, start in enumerate(range(0, len(text), PIECE_CHARACTERS)):
                yield name, n, text[start : start + PIECE_CHARACTERS]
