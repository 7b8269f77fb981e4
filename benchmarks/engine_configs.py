"""The benchmarked engines, some in two configurations, and the workloads that each supports."""

from typing import NamedTuple


class EngineConfig(NamedTuple):
    title: str
    workloads: tuple[str, ...]
    module: str
    """A module with `running(database_url, redis_url, goal, **options)`."""
    options: tuple[str, ...] = ()
    """Keywords that are set to true."""
    servers: tuple[str, ...] = ()
    """Which of Postgres and Redis it uses."""
    once: tuple[str, ...] = ()
    """Workloads that are not repeated."""


_BASIC = ("throughput", "latency", "sequence", "fan-out")
_COMMON = (*_BASIC, "signal", "idle")
_ALL = (*_COMMON, "replay", "routing")

ENGINES = {
    "driftway": EngineConfig("Driftway", _ALL, "on_driftway", servers=("postgres", "redis")),
    "absurd": EngineConfig("Absurd", _COMMON, "on_absurd", servers=("postgres",)),
    "dbos": EngineConfig("DBOS", _COMMON, "on_dbos", servers=("postgres",)),
    "dbos-direct": EngineConfig(
        "DBOS direct", (*_BASIC, "signal"), "on_dbos", ("direct",), ("postgres",)
    ),
    # Temporal's dev server slows as it fills, so repeating a throughput workload would be unfair to
    # it.
    "temporal": EngineConfig("Temporal", _ALL, "on_temporal", once=("throughput", "routing")),
    "temporal-local": EngineConfig(
        "Temporal local", _BASIC, "on_temporal", ("local",), once=("throughput",)
    ),
    "restate": EngineConfig("Restate", _COMMON, "on_restate"),
}
