"""Time each engine on each workload, and print the medians side by side."""

import argparse
import importlib
import json
import statistics
import sys

import asyncpg
import uvloop

from benchmarks.workloads import WORKLOADS, throughput
from driftway.local import LocalServers

ENGINES = ("driftway", "absurd")
DURABILITY = ("fsync", "synchronous_commit", "full_page_writes")

Results = dict[str, dict[str, list[float]]]


async def require_durability(url: str) -> None:
    connection = await asyncpg.connect(url)
    for setting in DURABILITY:
        if (value := await connection.fetchval("SELECT current_setting($1)", setting)) != "on":
            raise SystemExit(f"Postgres has {setting}={value}, so no figure would mean anything.")
    await connection.close()


async def measure(
    servers: LocalServers, name: str, letters: list[str], repeat: int, into: Results
) -> None:
    await require_durability(servers.database_url)
    running = importlib.import_module(f"benchmarks.on_{name}").running
    async with running(
        servers.database_url, servers.redis_url, WORKLOADS[letters[0]].goal
    ) as engine:
        await engine.in_sequence(1)
        await throughput(engine, 0.5)
        for letter in letters:
            figures = [await WORKLOADS[letter].measure(engine) for _ in range(repeat)]
            into[letter][name] = figures
            print(name, letter, *(f"{figure:.4g}" for figure in figures), file=sys.stderr)


def table(results: Results, engines: list[str]) -> str:
    lines = [["Workload", *engines, "Driftway's lead"], ["---"] * (len(engines) + 2)]
    for letter, by_engine in results.items():
        workload = WORKLOADS[letter]
        medians = {name: statistics.median(by_engine[name]) for name in engines}
        cells = [f"{m:,.0f}" if m >= 100 else f"{m:.3g}" for m in medians.values()]
        ours, lead = medians.pop("driftway", None), ""
        if ours and medians:
            more_is_better = workload.goal == "throughput"
            lead = f"{min(ours / m if more_is_better else m / ours for m in medians.values()):.1f}x"
        lines.append([f"{letter}: {workload.title} ({workload.unit})", *cells, lead])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def main() -> None:
    parser = argparse.ArgumentParser(prog="scripts/bench", description=__doc__)
    parser.add_argument("--only", type=str.upper, default="".join(WORKLOADS), help="such as AB")
    parser.add_argument("--engine", action="append", choices=ENGINES, help="all by default")
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print every figure")
    options = parser.parse_args()
    engines = options.engine or list(ENGINES)
    results: Results = {letter: {} for letter in WORKLOADS if letter in options.only}
    if not results:
        parser.error(f"--only takes letters from {''.join(WORKLOADS)}")
    for goal in ("throughput", "latency"):
        letters = [letter for letter in results if WORKLOADS[letter].goal == goal]
        for name in engines if letters else ():
            # New servers each time, so that no engine pays for another's vacuum or checkpoint.
            with LocalServers() as servers:
                uvloop.run(measure(servers, name, letters, options.repeat, results))
    print(json.dumps(results) if options.json else table(results, engines))


main()
