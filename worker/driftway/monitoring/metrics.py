"""Workers' readings and the namespace's demand, in Prometheus's terms."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from driftway.monitoring.queues import QueueStatus
from driftway.worker.metrics import BOUNDS, MetricsSnapshot, Times

_OF_LANES = {
    "demand": ("demand", "Ready work, running activities and work that is due within a minute."),
    "backlog": ("ready", "Turns and activities that wait for a worker."),
    "backlog_age_seconds": ("age", "How long the oldest ready work has been overdue."),
    "running_activities": ("running", "Activities that a worker holds."),
    "due_soon": ("soon", "Timers, ticks, retries and timeouts that are due within a minute."),
    "blocked_runs": ("blocked", "Runs that no live code can move."),
    "unserved": ("unserved", "Ready turns and activities that no live worker can take."),
    "workers": ("workers", "Live worker processes that serve the queue and marker."),
}
_COUNTED = {
    "activity_retries": (["activity"], "Attempts that failed, and will be tried again."),
    "activity_failures": (["activity"], "Attempts that failed, with no retry to come."),
    "runs_closed": (["workflow", "status"], "Runs that their own code has closed."),
    "version_decisions": (["workflow", "change_id", "version"], "Branches that runs have taken."),
}
_EDGES = [*map(floatToGoString, BOUNDS), "+Inf"]


class _Scrape(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def as_text(*families: Metric) -> bytes:
    return generate_latest(_Scrape(families))


def of_server(name: str, up: bool) -> Metric:
    return GaugeMetricFamily(f"driftway_{name}_up", "1 if the server answered.", value=up)


def of_lanes(namespace: str, lanes: Sequence[QueueStatus]) -> Iterator[Metric]:
    """Every worker of the namespace reports the same."""
    for name, (field, meaning) in _OF_LANES.items():
        # Not `namespace`, which Prometheus uses for Kubernetes's.
        labels = ["dw_namespace", "queue", "marker"]
        family = GaugeMetricFamily(f"driftway_{name}", meaning, labels=labels)
        for lane in lanes:
            family.add_metric([namespace, lane.queue, lane.marker or ""], getattr(lane, field))
        yield family


def of_processes(marker: str, readings: Mapping[int, MetricsSnapshot]) -> list[Metric]:
    """Each process has its own series, so that Prometheus sees a restart as a reset."""
    own = ["marker", "process"]
    ready = GaugeMetricFamily("driftway_process_ready", "1 if it takes work.", labels=own)
    slots = GaugeMetricFamily("driftway_slots", "Slots for activities.", labels=[*own, "pool"])
    used = GaugeMetricFamily("driftway_slots_used", "Slots in use.", labels=[*own, "pool"])
    turns = HistogramMetricFamily(
        "driftway_turn_seconds", "A turn's code and its commit.", labels=[*own, "workflow"]
    )
    attempts = HistogramMetricFamily(
        "driftway_activity_seconds", "One attempt at an activity.", labels=[*own, "activity"]
    )
    counters = {
        name: CounterMetricFamily(f"driftway_{name}", meaning, labels=[*own, *labels])
        for name, (labels, meaning) in _COUNTED.items()
    }
    for process, reading in readings.items():
        who = [marker, str(process)]
        ready.add_metric(who, reading.ready)
        for pool in reading.slots:
            slots.add_metric([*who, pool.pool], pool.size)
            used.add_metric([*who, pool.pool], pool.used)
        _add_times(turns, who, reading.turns)
        _add_times(attempts, who, reading.attempts)
        for name, values, count in reading.counts:
            counters[name].add_metric([*who, *values], count)
    return [ready, slots, used, turns, attempts, *counters.values()]


def _add_times(family: HistogramMetricFamily, who: list[str], named: Mapping[str, Times]) -> None:
    for name, times in named.items():
        buckets = list(zip(_EDGES, accumulate(times.counts), strict=True))
        family.add_metric([*who, name], buckets, times.seconds)
