"""Time each case at its usual size and at ten times that, and compare the time per item."""

import argparse
import asyncio
import json
import sys
import time
import traceback

import uvloop

from benchmarks.engine import clear_settings
from benchmarks.support import describe_error, number, positive, require_durability, scaled, table
from benchmarks.wide.cases import CASES
from benchmarks.wide.environment import CaseEnvironment, Timing, Timings
from driftway.devserver import LocalServers

WORSE_THAN_LINEAR = 1.5
"""Growth in the time per item that is more than noise."""
_TIMEOUT_SECONDS = 600

Results = dict[str, dict[int, Timings]]


async def measure(servers: LocalServers, name: str, size: int) -> Timings:
    await require_durability(servers.database_url)
    async with asyncio.timeout(_TIMEOUT_SECONDS), CaseEnvironment(servers) as env:
        return await CASES[name].measure(env, size)


def _duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{number(seconds)} s"
    return f"{number(seconds * 1e3)} ms" if seconds >= 1e-3 else f"{number(seconds * 1e6)} µs"


def _cells(usual: Timing, large: Timing) -> list[str]:
    each = [timing.seconds / timing.items for timing in (usual, large)]
    notes = ["GROWS"] if each[1] > each[0] * WORSE_THAN_LINEAR else []
    if large.limit:
        verdict = "met" if max(each) < large.limit else "MISSED"
        notes.append(f"{verdict}: under {_duration(large.limit)}")
    return [
        *(_duration(timing.seconds) for timing in (usual, large)),
        large.item,
        *map(_duration, each),
        f"{each[1] / each[0]:.2f}x",
        ", ".join(notes),
    ]


def report(results: Results) -> str:
    head = ["Case", "Sizes", "Usual", "At 10x", "Per", "Usual", "At 10x", "Growth", "Note"]
    rows = []
    for name, by_size in results.items():
        if len(by_size) == 2:
            sizes = " and ".join(f"{size:,}" for size in by_size)
            usual, large = by_size.values()
            rows += [
                [f"{name}: {label}" if label else name, sizes, *_cells(timing, large[label])]
                for label, timing in usual.items()
            ]
    return table(head, rows)


def _options() -> argparse.Namespace:
    cases = (f"  {name:22}{case.usual:,} {case.title}" for name, case in CASES.items())
    parser = argparse.ArgumentParser(
        prog="scripts/bench wide",
        description=__doc__,
        epilog="\n".join(["cases, at their usual sizes:", *cases]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "cases", nargs="*", type=str.lower, help="names, or how they begin; all by default"
    )
    parser.add_argument("--scale", type=positive, default=1, help="multiplies every size")
    parser.add_argument("--json", action="store_true", help="print every figure")
    options = parser.parse_args()
    for word in options.cases:
        if not any(name.startswith(word) for name in CASES):
            parser.error(f"no case begins with {word!r}. There are: {', '.join(CASES)}")
    options.cases = [name for name in CASES if name.startswith(tuple(options.cases or [""]))]
    return options


def main() -> None:
    options = _options()
    clear_settings()
    results: Results = {name: {} for name in options.cases}
    failures = {}
    with LocalServers() as servers:
        for name in options.cases:
            usual = scaled(CASES[name].usual, options.scale)
            for size in (usual, 10 * usual):
                began = time.perf_counter()
                try:
                    results[name][size] = timings = uvloop.run(measure(servers, name, size))
                except Exception as error:
                    traceback.print_exc()
                    failures[name] = f"at {size:,}: {describe_error(error)}"
                    break
                figures = ", ".join(_duration(timing.seconds) for timing in timings.values())
                spent = time.perf_counter() - began
                print(f"{name} at {size:,}: {figures} ({spent:.0f} s in all)", file=sys.stderr)
    if options.json:
        rows = [
            {"case": name, "part": label, "size": size, **timing._asdict()}
            for name, by_size in results.items()
            for size, timings in by_size.items()
            for label, timing in timings.items()
        ]
        print(json.dumps({"timings": rows, "failures": failures}))
    else:
        print(report(results), *(f"FAILED {n} {why}" for n, why in failures.items()), sep="\n")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
