"""Format the results as tables."""

from benchmarks.delay import RoundTrips
from benchmarks.engine_configs import ENGINES
from benchmarks.results import Row
from benchmarks.support import number, table

_PARTS = {
    "worker": "Worker",
    "client": "Client",
    "postgres": "Postgres",
    "redis": "Redis",
    "server": "Own server",
    "proxy": "Delay proxy",
}


def _cells(row: Row, names: list[str], figure: str = "value") -> list[str]:
    cells = {name: "failed" for name, outcome in row.outcomes.items() if outcome.failure}
    cells |= {name: number(median) for name, median in row.medians(figure).items()}
    return [cells.get(name, "") for name in names]


def _figures(rows: list[Row]) -> str:
    names = [name for name in ENGINES if any(name in row.outcomes for row in rows)]
    lines = []
    for row in rows:
        lead = f"{min(leads.values()):.2f}x" if (leads := row.leads()) else ""
        lines.append([row.title, *_cells(row, names), lead])
        if row.workload == "idle":
            lines.append(["Idle worker (% of a core)", *_cells(row, names, "cpu"), ""])
    return table(["Workload", *(ENGINES[name].title for name in names), "Lead"], lines)


def _cpu(row: Row) -> str:
    parts = {title: found for part, title in _PARTS.items() if (found := row.medians(part))}
    lines = [
        [ENGINES[name].title, *(number(ms[name]) if name in ms else "" for ms in parts.values())]
        for name in row.medians()
    ]
    delay = f", Postgres {row.delay:g} ms away" if row.delay else ""
    return table([f"CPU per run in the throughput workload{delay} (ms)", *parts], lines)


def report(rows: list[Row], trips: RoundTrips | None) -> str:
    sections = [_figures(rows), *(_cpu(row) for row in rows if row.workload == "throughput")]
    if trips:
        sections.append(
            f"A round trip to Postgres takes {trips.direct:.2f} ms, and {trips.delayed:.2f} ms "
            f"through the proxy.\nSo the real delay is {trips.delayed - trips.direct:.2f} ms, of "
            f"which forwarding alone costs {trips.forwarded - trips.direct:.2f} ms."
        )
    verdicts = [[v.workload, v.target, v.state, v.found] for row in rows for v in row.verdicts()]
    sections.append(table(["Workload", "Target", "Verdict", "Driftway"], verdicts))
    failures = [
        f"FAILED {ENGINES[name].title} on {row.title}: {outcome.failure}"
        for row in rows
        for name, outcome in row.outcomes.items()
        if outcome.failure
    ]
    return "\n\n".join([*sections, "\n".join(failures)]).rstrip()
