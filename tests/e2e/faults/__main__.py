"""Take workflows through seeded faults on throwaway servers, and check every guarantee."""

import argparse
import asyncio
import logging
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path

import uvloop

from tests.e2e.faults.ha.failovers import REDIS_GROUPS, Failovers
from tests.e2e.faults.ha.machine import SetUpError
from tests.e2e.faults.run import SAFEGUARDS, Plan, fault_run
from tests.e2e.faults.single import SingleServers

_REDIS_BESIDE = {"sync": "sentinel", "async": "cluster"}


def count(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError("give 1 or more")
    return number


def parse_options():
    parser = argparse.ArgumentParser(prog="scripts/faults", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="decides the workload and the faults")
    parser.add_argument("--workflows", type=count, help="100,000, or 3,000 with --without")
    parser.add_argument(
        "--faults",
        type=count,
        help="200, or 22 with --without; with --ha, 18 for each set-up, or 2 with --without",
    )
    parser.add_argument(
        "--without",
        choices=SAFEGUARDS,
        help="take a safeguard out of the throwaway database, to see the checker fail",
    )
    parser.add_argument("--keep-logs", action="store_true", help="even if every check passes")
    ha = parser.add_argument_group("high availability")
    ha.add_argument(
        "--ha",
        action="store_true",
        help="kill, freeze and switch the leaders of Patroni, Redis Sentinel and Redis Cluster",
    )
    ha.add_argument("--replication", choices=_REDIS_BESIDE, help="run only this mode of Postgres")
    ha.add_argument(
        "--redis",
        choices=REDIS_GROUPS,
        help="by default, Sentinel with sync and Cluster with async",
    )
    ha.add_argument("--only", choices=("postgres", "redis"), help="fail only this server's leaders")
    options = parser.parse_args()
    if options.ha and sys.platform != "linux":
        parser.error("--ha needs Linux")
    if options.ha and options.workflows:
        parser.error("--ha starts workflows for as long as its faults last: use --faults")
    if not options.ha and (options.replication or options.redis or options.only):
        parser.error("--replication, --redis and --only need --ha")
    if options.without == "turn-identity":
        if not options.ha or options.replication == "sync" or options.only == "redis":
            parser.error("turn-identity matters only when --ha promotes an asynchronous replica")
        options.replication, options.only = "async", "postgres"
    return options


def scenarios(options):
    """Yield each scenario to run, with its plan."""
    if not options.ha:
        workflows, faults, patience = (3000, 22, 20) if options.without else (100_000, 200, 90)
        workflows, faults = options.workflows or workflows, options.faults or faults
        in_flight = min(max(workflows // 5, 1), 1500)
        plan = Plan(options.seed, workflows, faults, in_flight, options.without, patience)
        yield SingleServers(), plan
        return
    faults = options.faults or (2 if options.without else 18)
    targets = [options.only] if options.only else ["postgres", "redis"]
    # A switchover loses nothing, so it cannot show that a safeguard is missing.
    kinds = ["kill", "freeze"] if options.without else ["kill", "freeze", "switch"]
    plan = Plan(options.seed, 0, faults, 80, options.without, time_limit=180 + 40 * faults)
    for mode in [options.replication] if options.replication else _REDIS_BESIDE:
        redis = options.redis or _REDIS_BESIDE[mode]
        yield Failovers(synchronous=mode == "sync", redis=redis, kinds=kinds, targets=targets), plan


def say(line):
    print(line, file=sys.stderr)


async def until_interrupted(work):
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that the servers have stopped when this exits."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, asyncio.current_task().cancel)
    return await work


def passes(scenario, plan, keep_logs):
    folder, began = Path(tempfile.mkdtemp(prefix="driftway-faults-")), time.monotonic()
    say(f"{scenario.title}. Logs are in {folder}, and are kept if a check fails")
    logging.basicConfig(
        filename=folder / "client.log", format="%(asctime)s %(message)s", force=True
    )
    report = uvloop.run(until_interrupted(fault_run(scenario, plan, folder, say)))

    print(f"\n{scenario.title}. Seed {plan.seed}, {time.monotonic() - began:.0f} s")
    for what, number in report.counts.items():
        print(f"{number:10,} {what}")
    print(f"{sum(report.faults.values()):10,} faults")
    for kind, number in sorted(report.faults.items()):
        print(f"{number:14,} {kind.replace('_', ' ')}")
    for rule in report.rules:
        found = report.violations.get(rule, [])
        print(f"BROKEN  {rule} ({len(found):,})" if found else f"held    {rule}")
        for violation in found[:3]:
            print(f"          {violation}")
    print(flush=True)
    if not report.violations and not keep_logs:
        shutil.rmtree(folder)
    return not report.violations


def main():
    options = parse_options()
    try:
        results = [passes(*each, options.keep_logs) for each in scenarios(options)]
        status = 0 if all(results) else 1
    except* (KeyboardInterrupt, asyncio.CancelledError):
        say("Interrupted")
        status = 130
    except* SetUpError as errors:
        while isinstance(errors, ExceptionGroup):
            errors = errors.exceptions[0]
        say(f"The servers failed, so nothing was checked. {errors}. See their logs.")
        status = 3
    sys.exit(status)


main()
