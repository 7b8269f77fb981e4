"""Draw distinct edits from a seed, evenly over the kinds of edit."""

import ast
import difflib
import functools
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.edits import code_edits, data_edits
from benchmarks.edits.source import NoSiteError, Source

KINDS: Mapping[str, Callable[[Source], None]] = {
    kind.__name__: kind for kind in (*code_edits.KINDS, *data_edits.KINDS)
}
_TRIES = 200
"""A kind has run out of edits after this many draws in a row have found no new one."""


@dataclass(frozen=True)
class Edit:
    kind: str
    application: str
    source: str
    renames: Mapping[str, str]

    def diff(self) -> str:
        versions = original(self.application).splitlines(), self.source.splitlines()
        return "\n".join(list(difflib.unified_diff(*versions, n=1, lineterm=""))[2:])


@functools.cache
def original(application: str) -> str:
    """Return an application's source, formatted as an edited one is."""
    file = Path(__file__).with_name("corpus") / f"{application}.py"
    return ast.unparse(ast.parse(file.read_text())) + "\n"


def draw_edits(
    seed: int, count: int, kinds: Sequence[str], applications: Sequence[str]
) -> list[Edit]:
    """Return `count` edits, or as many as these kinds can make of these applications."""
    edits: list[Edit] = []
    seen = {original(application) for application in applications}
    draws = {kind: random.Random(f"{seed} {kind}") for kind in kinds}
    while draws and len(edits) < count:
        for kind, draw in list(draws.items())[: count - len(edits)]:
            if (edit := _draw_new(kind, draw, applications, seen)) is None:
                del draws[kind]
            else:
                seen.add(edit.source)
                edits.append(edit)
    return edits


def _draw_new(
    kind: str, draw: random.Random, applications: Sequence[str], seen: set[str]
) -> Edit | None:
    for _ in range(_TRIES):
        application = draw.choice(applications)
        source = Source(original(application), draw)
        try:
            KINDS[kind](source)
        except NoSiteError:
            continue
        if (text := source.text()) not in seen:
            return Edit(kind, application, text, source.renames)
    return None
