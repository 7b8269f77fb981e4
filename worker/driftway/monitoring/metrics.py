"""Convert workers' metrics snapshots and the queues' status to Prometheus metrics."""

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

from driftway.routing.queue_status import QueueStatus
from driftway.worker.metrics import BUCKET_SECONDS, Histogram, MetricsSnapshot

_QUEUE_GAUGES = {
    "demand": ("demand", "Ready work, running activities and work that is due within a minute."),
    "backlog": ("ready", "Turns and activities that wait for a worker."),
    "backlog_age_seconds": ("age", "How long the oldest ready work has been overdue."),
    "running_activities": ("running", "Activities that a worker is running."),
    "due_soon": ("soon", "Timers, ticks, retries and timeouts that are due within a minute."),
    "blocked_runs": ("blocked", "Runs that are blocked until their code is fixed."),
    "unserved": ("unserved", "Ready turns and activities that no live worker can take."),
    "workers": ("workers", "Live worker processes that serve the queue and marker."),
}
_COUNTERS = {
    "activity_retries": (["activity"], "Attempts that failed, and will be tried again."),
    "activity_failures": (["activity"], "Attempts that failed, with no retry to come."),
    "runs_closed": (["workflow", "status"], "Runs closed by their workflow code."),
    "version_decisions": (["workflow", "change_id", "version"], "Branches that runs have taken."),
}
_BUCKET_BOUNDS = [*map(floatToGoString, BUCKET_SECONDS), "+Inf"]


class _Scrape(Collector):
    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


def as_text(namespace: str, *families: Metric) -> bytes:
    """Label every series with the namespace, so that alerts can tell namespaces apart."""
    # Not `namespace`: Prometheus uses that label for the Kubernetes namespace.
    label = {"dw_namespace": namespace}
    for family in families:
        family.samples = [one._replace(labels=label | one.labels) for one in family.samples]
    return generate_latest(_Scrape(families))


def server_up(name: str, up: bool) -> Metric:
    return GaugeMetricFamily(f"driftway_{name}_up", "1 if the server answered.", value=up)


def queue_metrics(queues: Sequence[QueueStatus]) -> Iterator[Metric]:
    """Yield the queue gauges. Every worker in the namespace reports the same values."""
    for name, (field, help_text) in _QUEUE_GAUGES.items():
        family = GaugeMetricFamily(f"driftway_{name}", help_text, labels=["queue", "marker"])
        for queue in queues:
            family.add_metric([queue.queue, queue.marker or ""], getattr(queue, field))
        yield family


def process_metrics(marker: str, snapshots: Mapping[int, MetricsSnapshot]) -> list[Metric]:
    """Return one series per process, so that Prometheus sees a restart as a counter reset."""
    common = ["marker", "process"]
    ready = GaugeMetricFamily("driftway_process_ready", "1 if it takes work.", labels=common)
    slots = GaugeMetricFamily("driftway_slots", "Slots for activities.", labels=[*common, "pool"])
    used = GaugeMetricFamily("driftway_slots_used", "Slots in use.", labels=[*common, "pool"])
    turns = HistogramMetricFamily(
        "driftway_turn_seconds", "A turn's code and its commit.", labels=[*common, "workflow"]
    )
    attempts = HistogramMetricFamily(
        "driftway_activity_seconds", "One attempt at an activity.", labels=[*common, "activity"]
    )
    counters = {
        name: CounterMetricFamily(f"driftway_{name}", help_text, labels=[*common, *labels])
        for name, (labels, help_text) in _COUNTERS.items()
    }
    for process, snapshot in snapshots.items():
        process_labels = [marker, str(process)]
        ready.add_metric(process_labels, snapshot.ready)
        for pool in snapshot.slots:
            slots.add_metric([*process_labels, pool.pool], pool.size)
            used.add_metric([*process_labels, pool.pool], pool.used)
        _add_times(turns, process_labels, snapshot.turns)
        _add_times(attempts, process_labels, snapshot.attempts)
        for name, values, count in snapshot.counts:
            counters[name].add_metric([*process_labels, *values], count)
    return [ready, slots, used, turns, attempts, *counters.values()]


def _add_times(
    family: HistogramMetricFamily, process_labels: list[str], named: Mapping[str, Histogram]
) -> None:
    for name, times in named.items():
        buckets = list(zip(_BUCKET_BOUNDS, accumulate(times.counts), strict=True))
        family.add_metric([*process_labels, name], buckets, times.seconds)
