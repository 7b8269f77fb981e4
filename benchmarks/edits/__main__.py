"""Measure how often `dw check` passes a harmful edit, and how often it fails a harmless one.

Each edit is checked, then deployed on real servers, and every waiting run is taken to its end. The
exit status is 1 unless the check passed no harmful edit and failed under 2% of the harmless ones.
"""

import argparse
import os
import sys
from collections.abc import Callable, Iterable

from benchmarks.edits import scores
from benchmarks.edits.drawing import KINDS, draw_edits
from benchmarks.edits.pool import measure
from benchmarks.edits.scenarios import APPLICATIONS
from benchmarks.support import positive
from driftway.devserver import servers_for_tests


def _some_of(known: Iterable[str]) -> Callable[[str], list[str]]:
    def parse(text: str) -> list[str]:
        names = text.lower().replace(",", " ").split()
        if not names or not set(names) <= set(known):
            raise argparse.ArgumentTypeError(f"choose from {', '.join(known)}")
        return names

    return parse


def _count(text: str) -> int:
    return int(positive(str(int(text))))


def main() -> int:
    names = [application.name for application in APPLICATIONS]
    parser = argparse.ArgumentParser(prog="scripts/edits", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="another seed draws other edits")
    parser.add_argument("--edits", type=_count, default=540, help="how many edits to draw")
    parser.add_argument("--kinds", type=_some_of(KINDS), default=list(KINDS), help="as in a,b")
    parser.add_argument("--apps", type=_some_of(names), default=names, help="as in a,b")
    parser.add_argument("--jobs", type=_count, default=os.cpu_count(), help="processes to use")
    parser.add_argument("--all", action="store_true", help="show every edit, not only mistakes")
    options = parser.parse_args()
    edits = draw_edits(options.seed, options.edits, options.kinds, options.apps)
    if not edits:
        parser.error("these kinds of edit apply to none of these applications")
    with servers_for_tests() as servers:
        verdicts, waiting = measure(servers, edits, options.jobs)
    for verdict in verdicts:
        if options.all or scores.is_mistake(verdict):
            print(scores.describe(verdict))
    score = scores.Score.of(verdicts, "check")
    kinds, applications = {e.kind for e in edits}, {e.application for e in edits}
    print(
        f"{scores.by_kind(verdicts)}\n\n"
        f"Seed {options.seed}: {len(edits)} edits of {len(kinds)} kinds, "
        f"to {len(applications)} applications with {waiting} waiting runs.\n"
        f"dw check {score}.\n"
        f"Plain replay {scores.Score.of(verdicts, 'replay')}."
    )
    return 0 if score.meets_goal else 1


if __name__ == "__main__":
    sys.exit(main())
