"""Each workload's results across the engines, and whether Driftway meets its targets."""

import statistics
from typing import Literal

from msgspec import Struct

from benchmarks.engine_configs import ENGINES
from benchmarks.measurement import Outcome
from benchmarks.support import number
from benchmarks.workloads import IDLE_MB, IDLE_PERCENT, WORKLOADS

OURS = "driftway"


class Verdict(Struct):
    workload: str
    target: str
    state: Literal["met", "MISSED", "not judged"]
    found: str


class Row(Struct):
    workload: str
    delay: float = 0
    """Milliseconds added to each round trip to Postgres."""
    outcomes: dict[str, Outcome] = {}

    @property
    def title(self) -> str:
        spec = WORKLOADS[self.workload]
        delay = f", Postgres {self.delay:g} ms away" if self.delay else ""
        return f"{spec.title}{delay} ({spec.unit})"

    @property
    def more_is_better(self) -> bool:
        return WORKLOADS[self.workload].unit.endswith("/s")

    def medians(self, figure: str = "value") -> dict[str, float]:
        return {
            name: statistics.median(figures[figure] for figures in outcome.repeats)
            for name, outcome in self.outcomes.items()
            if outcome.repeats and figure in outcome.repeats[0]
        }

    def leads(self) -> dict[str, float]:
        """Return how many times better Driftway did than each other engine."""
        peers = self.medians()
        if (ours := peers.pop(OURS, None)) is None:
            return {}
        return {name: ours / it if self.more_is_better else it / ours for name, it in peers.items()}

    def verdicts(self) -> list[Verdict]:
        if self.delay:
            return []
        if self.workload == "idle":
            return [
                self._under("value", IDLE_MB, " MB"),
                self._under("cpu", IDLE_PERCENT, "% of a core"),
            ]
        return [self._ahead(*target) for target in WORKLOADS[self.workload].leads.items()]

    def _under(self, figure: str, limit: float, unit: str) -> Verdict:
        target = f"under {limit}{unit}"
        if (ours := self.medians(figure).get(OURS)) is None:
            return Verdict(self.workload, target, "not judged", "no figure for Driftway")
        state = "met" if ours < limit else "MISSED"
        return Verdict(self.workload, target, state, f"{number(ours)}{unit}")

    def _ahead(self, peer: str, times: float) -> Verdict:
        """Judge a target. It is never "met" while an engine that it refers to has no result."""
        supporting = [
            name for name, it in ENGINES.items() if self.workload in it.workloads and name != OURS
        ]
        rivals = supporting if peer == "best" else [peer]
        target = f"{times:g}x {'the best peer' if peer == 'best' else ENGINES[peer].title}"
        leads = {name: lead for name, lead in self.leads().items() if name in rivals}
        absent = [ENGINES[name].title for name in (OURS, *rivals) if name not in self.medians()]
        state, found = "not judged" if absent else "met", []
        if leads:
            best = min(leads, key=leads.__getitem__)
            found.append(f"{leads[best]:.2f}x {ENGINES[best].title}")
            state = "MISSED" if leads[best] < times else state
        if absent:
            found.append(f"no figure for {', '.join(absent)}")
        return Verdict(self.workload, target, state, "; ".join(found))
