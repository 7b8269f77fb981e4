"""Time each engine on each workload, and print the medians side by side."""

import argparse
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import msgspec
import uvloop

from benchmarks import charts, delay, tools, trial
from benchmarks.engine import forget_settings
from benchmarks.entrants import ENTRANTS
from benchmarks.figures import cause, number, positive, require_durability
from benchmarks.report import report
from benchmarks.results import Row
from benchmarks.trial import Outcome, Trial
from benchmarks.workloads import WORKLOADS
from driftway.devserver import LocalServers

_DELAYED = "AB"


def _attempt(plan: Trial, milliseconds: float) -> dict[str, Outcome]:
    entrant = ENTRANTS[plan.entrant]
    if entrant.module == "on_restate":
        tools.restate()
        # Its server looks for new releases even with telemetry off.
        if subprocess.run([*tools.ISOLATED, "true"]).returncode:
            raise PermissionError("Restate runs only in a network namespace, which was refused.")
        return trial.run(plan, tools.ISOLATED)
    if entrant.module == "on_temporal":
        tools.temporal()
        return trial.run(plan)
    with ExitStack() as stack:
        # New servers each time, so that no engine pays for another's vacuum or checkpoint.
        servers = stack.enter_context(LocalServers())
        uvloop.run(require_durability(servers.database_url))
        plan.database_url, plan.redis_url = servers.database_url, servers.redis_url
        plan.pids = {name: getattr(servers, name).pid for name in entrant.servers}
        if milliseconds:
            proxy = stack.enter_context(delay.proxy(servers.database_url, milliseconds))
            plan.database_url, plan.pids["proxy"] = proxy
        return trial.run(plan)


def _measure(rows: list[Row], name: str, options: argparse.Namespace) -> None:
    """The rows have one goal and one delay."""
    letters = [row.letter for row in rows]
    try:
        outcomes = _attempt(Trial(name, letters, options.repeat, options.scale), rows[0].delay)
    except (OSError, subprocess.SubprocessError) as error:
        outcomes = dict.fromkeys(letters, Outcome(failure=cause(error)))
    for row in rows:
        row.outcomes[name] = outcome = outcomes[row.letter]
        figures = " ".join(number(figures["value"]) for figures in outcome.repeats)
        print(f"{name}, {row.title}: {outcome.failure or figures}", file=sys.stderr)


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="scripts/bench",
        description=__doc__,
        epilog="`scripts/bench wide` times Driftway alone, on each of its paths, at two sizes.",
    )
    letters = "".join(WORKLOADS)
    add = parser.add_argument
    add("--only", type=str.upper, default=letters, help="such as AB; I is the idle worker")
    add("--engine", action="append", type=str.lower, choices=ENTRANTS, help="all by default")
    add("--repeat", type=int, default=3, help="3 by default")
    add("--scale", type=positive, default=1, help="multiplies every size and duration")
    add("--delay", type=positive, metavar="MS", help="also A and B with Postgres this far away")
    add("--svg", type=Path, metavar="FILE", help="also save the chart; from the repository's root")
    add("--json", action="store_true", help="print every figure")
    options = parser.parse_args()
    options.only = set(options.only) - set(", ")
    if not options.only or not options.only.issubset(letters):
        parser.error(f"--only takes letters from {letters}")
    if options.repeat < 1:
        parser.error("--repeat must be 1 or more")
    if options.delay and options.only.isdisjoint(_DELAYED):
        parser.error("--delay repeats A and B, so --only must have one of them")
    if options.svg and (options.svg.is_dir() or not options.svg.parent.is_dir()):
        parser.error(f"--svg takes a file in a folder that exists, not {options.svg}")
    return options


def main() -> None:
    options = _options()
    forget_settings()
    rows = [Row(letter) for letter in WORKLOADS if letter in options.only]
    trips = None
    if options.delay:
        rows += [Row(letter, options.delay) for letter in _DELAYED if letter in options.only]
        with LocalServers() as servers:
            trips = delay.round_trips(servers.database_url, options.delay)
    groups: dict[object, list[Row]] = {}
    for row in rows:
        groups.setdefault((WORKLOADS[row.letter].goal, row.delay), []).append(row)
    for group in groups.values():
        for name in dict.fromkeys(options.engine or ENTRANTS):
            entrant = ENTRANTS[name]
            able = [row for row in group if row.letter in entrant.letters]
            if able and ("postgres" in entrant.servers or not able[0].delay):
                _measure(able, name, options)
    rows = [row for row in rows if row.outcomes]
    if not rows:
        raise SystemExit("None of those engines does any of those workloads.")
    if options.json:
        everything = {
            "scale": options.scale,
            "rows": [msgspec.structs.asdict(row) | {"medians": row.medians()} for row in rows],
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
