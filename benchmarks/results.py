"""The outcomes of a whole run, and what they say of each target."""

import statistics
from typing import Literal

from msgspec import Struct

from benchmarks.entrants import ENTRANTS
from benchmarks.figures import number
from benchmarks.trial import Outcome
from benchmarks.workloads import IDLE_MB, IDLE_PERCENT, WORKLOADS

OURS = "driftway"


class Verdict(Struct):
    letter: str
    target: str
    state: Literal["met", "MISSED", "not judged"]
    found: str


class Row(Struct):
    letter: str
    delay: float = 0
    """Milliseconds added to each round trip to Postgres."""
    outcomes: dict[str, Outcome] = {}

    @property
    def title(self) -> str:
        workload = WORKLOADS[self.letter]
        delay = f", Postgres {self.delay:g} ms away" if self.delay else ""
        return f"{self.letter}. {workload.title}{delay} ({workload.unit})"

    @property
    def more_is_better(self) -> bool:
        return WORKLOADS[self.letter].unit.endswith("/s")

    def medians(self, figure: str = "value") -> dict[str, float]:
        return {
            name: statistics.median(figures[figure] for figures in outcome.repeats)
            for name, outcome in self.outcomes.items()
            if outcome.repeats and figure in outcome.repeats[0]
        }

    def leads(self) -> dict[str, float]:
        """How many times better Driftway did than each peer."""
        peers = self.medians()
        if (ours := peers.pop(OURS, None)) is None:
            return {}
        return {name: ours / it if self.more_is_better else it / ours for name, it in peers.items()}

    def verdicts(self) -> list[Verdict]:
        if self.delay:
            return []
        if self.letter == "I":
            return [
                self._under("value", IDLE_MB, " MB"),
                self._under("cpu", IDLE_PERCENT, "% of a core"),
            ]
        return [self._ahead(*target) for target in WORKLOADS[self.letter].leads.items()]

    def _under(self, figure: str, limit: float, unit: str) -> Verdict:
        target = f"under {limit}{unit}"
        if (ours := self.medians(figure).get(OURS)) is None:
            return Verdict(self.letter, target, "not judged", "no figure for Driftway")
        state = "met" if ours < limit else "MISSED"
        return Verdict(self.letter, target, state, f"{number(ours)}{unit}")

    def _ahead(self, peer: str, times: float) -> Verdict:
        """A target is not met while a peer that it speaks of has no figure."""
        able = [name for name, it in ENTRANTS.items() if self.letter in it.letters and name != OURS]
        rivals = able if peer == "best" else [peer]
        target = f"{times:g}x {'the best peer' if peer == 'best' else ENTRANTS[peer].title}"
        leads = {name: lead for name, lead in self.leads().items() if name in rivals}
        absent = [ENTRANTS[name].title for name in (OURS, *rivals) if name not in self.medians()]
        state, found = "not judged" if absent else "met", []
        if leads:
            best = min(leads, key=leads.__getitem__)
            found.append(f"{leads[best]:.2f}x {ENTRANTS[best].title}")
            state = "MISSED" if leads[best] < times else state
        if absent:
            found.append(f"no figure for {', '.join(absent)}")
        return Verdict(self.letter, target, state, "; ".join(found))
