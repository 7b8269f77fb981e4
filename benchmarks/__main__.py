"""Time each engine on each workload, and print the medians side by side."""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec
import uvloop

from benchmarks import charts, delay, measurement, peer_servers
from benchmarks.engine import clear_settings
from benchmarks.engine_configs import ENGINES
from benchmarks.measurement import MeasurementPlan, Outcome
from benchmarks.report import report
from benchmarks.results import Row
from benchmarks.support import describe_error, number, positive, require_durability
from benchmarks.workloads import WORKLOADS
from driftway.devserver import LocalServers

_DELAYED = ("throughput", "latency")


def _run_on_fresh_servers(plan: MeasurementPlan, milliseconds: float) -> dict[str, Outcome]:
    config = ENGINES[plan.engine]
    if config.module == "on_restate":
        peer_servers.restate()
        # Restate's server checks for new releases even with telemetry off, so isolate it.
        if subprocess.run([*peer_servers.ISOLATED, "true"]).returncode:
            raise PermissionError("Restate runs only in a network namespace, which was refused.")
        return measurement.run(plan, peer_servers.ISOLATED)
    if config.module == "on_temporal":
        peer_servers.temporal()
        return measurement.run(plan)
    with ExitStack() as stack:
        # New servers each time, so that no engine pays for another's vacuum or checkpoint.
        servers = stack.enter_context(LocalServers())
        uvloop.run(require_durability(servers.database_url))
        plan.database_url, plan.redis_url = servers.database_url, servers.redis_url
        plan.pids = {name: getattr(servers, name).pid for name in config.servers}
        if milliseconds:
            proxy = stack.enter_context(delay.proxy(servers.database_url, milliseconds))
            plan.database_url, plan.pids["proxy"] = proxy
        return measurement.run(plan)


def _measure(rows: list[Row], name: str, options: argparse.Namespace) -> None:
    """Measure one engine on `rows`, which all have the same goal and the same delay."""
    workloads = [row.workload for row in rows]
    try:
        outcomes = _run_on_fresh_servers(
            MeasurementPlan(name, workloads, options.repeat, options.scale), rows[0].delay
        )
    except (OSError, subprocess.SubprocessError) as error:
        outcomes = dict.fromkeys(workloads, Outcome(failure=describe_error(error)))
    for row in rows:
        row.outcomes[name] = outcome = outcomes[row.workload]
        figures = " ".join(number(figures["value"]) for figures in outcome.repeats)
        print(f"{name}, {row.title}: {outcome.failure or figures}", file=sys.stderr)


def _workloads(text: str) -> set[str]:
    """Parse `--only`: names separated by commas, or their one-letter short forms."""
    by_letter = {workload.letter: name for name, workload in WORKLOADS.items()}
    names = set()
    for word in text.lower().replace(",", " ").split() or [text]:
        if word in WORKLOADS:
            names.add(word)
        elif word and by_letter.keys() >= set(word.upper()):
            names.update(by_letter[letter] for letter in word.upper())
        else:
            raise argparse.ArgumentTypeError(f"{word!r} is not one of {', '.join(WORKLOADS)}")
    return names


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog="`scripts/bench wide` times Driftway alone, on each of its paths, at two sizes.",
    )
    choices = ", ".join(f"{name} ({workload.letter})" for name, workload in WORKLOADS.items())
    add = parser.add_argument
    add("--only", type=_workloads, default=set(WORKLOADS), help=f"a comma list of: {choices}")
    add("--engine", action="append", type=str.lower, choices=ENGINES, help="all by default")
    add("--repeat", type=int, default=3, help="3 by default")
    add("--scale", type=positive, default=1, help="multiplies every size and duration")
    add(
        "--delay",
        type=positive,
        metavar="MS",
        help="also time throughput and latency with this delay to Postgres",
    )
    add("--svg", type=Path, metavar="FILE", help="also save the chart; from the repository's root")
    add("--json", action="store_true", help="print every figure")
    options = parser.parse_args()
    if options.repeat < 1:
        parser.error("--repeat must be 1 or more")
    if options.delay and options.only.isdisjoint(_DELAYED):
        parser.error("--delay repeats throughput and latency, so --only must have one of them")
    if options.svg and (options.svg.is_dir() or not options.svg.parent.is_dir()):
        parser.error(f"--svg takes a file in a folder that exists, not {options.svg}")
    return options


def main() -> None:
    options = _options()
    clear_settings()
    rows = [Row(name) for name in WORKLOADS if name in options.only]
    trips = None
    if options.delay:
        rows += [Row(name, options.delay) for name in _DELAYED if name in options.only]
        with LocalServers() as servers:
            trips = delay.round_trips(servers.database_url, options.delay)
    groups: dict[object, list[Row]] = {}
    for row in rows:
        groups.setdefault((WORKLOADS[row.workload].goal, row.delay), []).append(row)
    for group in groups.values():
        for name in dict.fromkeys(options.engine or ENGINES):
            config = ENGINES[name]
            supported = [row for row in group if row.workload in config.workloads]
            if supported and ("postgres" in config.servers or not supported[0].delay):
                _measure(supported, name, options)
    rows = [row for row in rows if row.outcomes]
    if not rows:
        raise SystemExit("None of those engines does any of those workloads.")
    if options.json:
        everything = {
            "scale": options.scale,
            "rows": [
                msgspec.structs.asdict(row)
                | {"letter": WORKLOADS[row.workload].letter, "medians": row.medians()}
                for row in rows
            ],
            "targets": [verdict for row in rows for verdict in row.verdicts()],
            "round_trip_ms": trips and trips._asdict(),
        }
        print(msgspec.json.encode(everything).decode())
    else:
        if options.scale != 1:
            print(f"Every size and duration is {options.scale:g} of what its title says.\n")
        print(report(rows, trips), charts.as_text(rows), sep="\n")
    if options.svg:
        options.svg.write_text(charts.as_svg(rows), encoding="utf-8")
    sys.exit(any(outcome.failure for row in rows for outcome in row.outcomes.values()))


if __name__ == "__main__":
    main()
