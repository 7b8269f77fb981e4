"""The engines that are timed, some of them in two ways, and which workloads each can do."""

from typing import NamedTuple


class Entrant(NamedTuple):
    title: str
    letters: str
    module: str
    """It has `running(database_url, redis_url, goal, **options)`."""
    options: tuple[str, ...] = ()
    """Keywords that are set to true."""
    servers: tuple[str, ...] = ()
    """Which of Postgres and Redis it uses."""
    once: str = ""
    """Workloads that are not repeated."""


ENTRANTS = {
    "driftway": Entrant("Driftway", "ABCDEFGI", "on_driftway", servers=("postgres", "redis")),
    "absurd": Entrant("Absurd", "ABCDEI", "on_absurd", servers=("postgres",)),
    "dbos": Entrant("DBOS", "ABCDEI", "on_dbos", servers=("postgres",)),
    "dbos-direct": Entrant("DBOS direct", "ABCDE", "on_dbos", ("direct",), ("postgres",)),
    # Its dev server slows as it fills, so a repeat of A or G would only count against it.
    "temporal": Entrant("Temporal", "ABCDEFGI", "on_temporal", once="AG"),
    "temporal-local": Entrant("Temporal local", "ABCD", "on_temporal", ("local",), once="A"),
    "restate": Entrant("Restate", "ABCDEI", "on_restate"),
}
