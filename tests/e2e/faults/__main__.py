"""Take workflows through seeded faults on throwaway servers, and check every guarantee."""

import argparse
import shutil
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from tests.e2e.faults.checker import RULES
from tests.e2e.faults.run import SAFEGUARDS, WORKERS_LIVE, Plan, fault_run


def count(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return number


def main():
    parser = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="decides the workload and the faults")
    parser.add_argument("--workflows", type=count, help="100,000, or 3,000 with --without")
    parser.add_argument("--faults", type=count, help="200, or 22 with --without")
    parser.add_argument(
        "--without",
        choices=SAFEGUARDS,
        help="take a safeguard out of the throwaway database, to see the checker fail",
    )
    options = parser.parse_args()
    workflows, faults, patience = (3000, 22, 20) if options.without else (100_000, 200, 90)
    workflows, faults = options.workflows or workflows, options.faults or faults
    in_flight = min(max(workflows // 5, 1), 1500)
    plan = Plan(options.seed, workflows, faults, in_flight, options.without, patience)
    folder, began = Path(tempfile.mkdtemp(prefix="driftway-faults-")), time.monotonic()
    print(f"Logs are in {folder}, and are kept if a check fails", file=sys.stderr)
    report = uvloop.run(fault_run(plan, folder, lambda line: print(line, file=sys.stderr)))

    print(f"\nSeed {plan.seed}, {time.monotonic() - began:.0f} s")
    for what, number in report.counts.items():
        print(f"{number:10,} {what}")
    print(f"{sum(report.faults.values()):10,} faults")
    for kind, number in sorted(report.faults.items()):
        print(f"{number:14,} {kind.replace('_', ' ')}")
    for rule in (*RULES, WORKERS_LIVE):
        found = report.violations.get(rule, [])
        print(f"BROKEN  {rule} ({len(found):,})" if found else f"held    {rule}")
        for violation in found[:3]:
            print(f"          {violation}")
    if report.violations:
        sys.exit(1)
    shutil.rmtree(folder)


main()
