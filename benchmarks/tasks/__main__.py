"""Time plain tasks, from their start to their result, on Driftway and on Celery with Redis."""

import argparse
import statistics
import time

import uvloop

from benchmarks.engine import clear_settings
from benchmarks.support import number, positive, require_durability, scaled, table
from benchmarks.tasks.setups import HEADLINE, SETUPS, Running, Setup
from benchmarks.workloads import IN_FLIGHT, Figures, cpu_by_part
from driftway.devserver import LocalServers

_PARTS = ("client", "worker", "redis", "postgres")
_SECONDS = 4


def _once(running: Running, scale: float) -> Figures:
    before, began = cpu_by_part(running.pids), time.perf_counter()
    tasks = running.keep_busy(min(IN_FLIGHT, scaled(IN_FLIGHT, scale)), _SECONDS * scale)
    rate, after = tasks / (time.perf_counter() - began), cpu_by_part(running.pids)
    cpu = {part: 1000 * (after[part] - before[part]) / tasks for part in after}
    return {"rate": rate, "total": sum(cpu.values()), **cpu}


def _measure(setup: Setup, repeat: int, scale: float) -> Figures:
    with LocalServers() as servers:
        uvloop.run(require_durability(servers.database_url))
        with setup(servers) as running:
            running.keep_busy(1, 0)  # Waits until the worker is ready.
            _once(running, scale / 4)
            repeats = [_once(running, scale) for _ in range(repeat)]
    return {name: statistics.median(each[name] for each in repeats) for name in repeats[0]}


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench tasks", description=__doc__)
    add = parser.add_argument
    add("--only", default="", metavar="TEXT", help="only the setups whose names contain this")
    add("--repeat", type=int, default=3, metavar="N", help="report the median of N; by default 3")
    add("--scale", type=positive, default=1.0, help="multiply each size and duration by this")
    options = parser.parse_args()
    names = [name for name in SETUPS if options.only.strip().lower() in name.lower()]
    if options.repeat < 1:
        parser.error("--repeat must be 1 or more")
    if not names:
        parser.error(f"--only matches none of: {'; '.join(SETUPS)}")
    clear_settings()
    found = {name: _measure(SETUPS[name], options.repeat, options.scale) for name in names}
    columns = ("rate", "total", *_PARTS)
    rows = [
        [name, *(number(figures[c]) if c in figures else "" for c in columns)]
        for name, figures in found.items()
    ]
    print(table(["Setup", "Tasks/s", "CPU ms per task", *map(str.title, _PARTS)], rows))
    celery = [figures for name, figures in found.items() if name.startswith("Celery")]
    if celery and HEADLINE in found:
        faster = found[HEADLINE]["rate"] / max(figures["rate"] for figures in celery)
        leaner = min(figures["total"] for figures in celery) / found[HEADLINE]["total"]
        print(
            f"\n{HEADLINE} has {faster:.1f} times the rate of the best Celery (the target is 2), "
            f"and does {leaner:.1f} times as many tasks for each second of CPU."
        )


if __name__ == "__main__":
    main()
