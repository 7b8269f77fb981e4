"""Records where a turn drew from the run's random generator.

The values are not stored: replay draws them again, in the same order. So an edit that adds or
removes a draw changes every later value, and this record is how a check can tell.
"""

from collections.abc import Sequence
from random import Random

from msgspec import Struct

from driftway.replay.stack import stack_in_turn
from driftway.replay.state import ExecutionState

_RECORDED_PER_TURN = 32
"""A shift shows in the first draws after it, so a turn that draws in a loop need not record all."""


class Draw(Struct, frozen=True):
    """One call of `random()` or `uuid4()`."""

    site: str
    """A digest of the statements that made the call."""
    method: str
    """A digest of the generator's method and its literal arguments, if the statement shows them."""
    position: int
    """The generator's position, which decides the value."""


def note_draw(state: ExecutionState, generator: Random) -> None:
    if state.draws.count(" ") < _RECORDED_PER_TURN:
        site, method = state.definition.draw_sites.identify(frame for frame, _ in stack_in_turn())
        state.draws += f"{site},{method},{generator.getstate()[1][-1]} "


def parse_draws(text: str) -> Sequence[Draw]:
    parts = (draw.split(",") for draw in text.split())
    return [Draw(site, method, int(position)) for site, method, position in parts]
