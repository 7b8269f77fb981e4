"""Measure one engine on some workloads, in a child process that is also the engine's client."""

import asyncio
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from pathlib import Path

import msgspec
import uvloop

from benchmarks.engine_configs import ENGINES
from benchmarks.support import describe_error, scaled
from benchmarks.workloads import WORKLOADS, Figures, keep_busy, seconds_for

_TIMEOUT_SECONDS = 90
"""Seconds allowed for starting an engine, or for one repeat."""
_ORDER = ("idle", "latency", "signal", "replay", "sequence", "fan-out", "throughput", "routing")
"""The light workloads go first, before heavier ones leave work running in the background."""


class MeasurementPlan(msgspec.Struct):
    engine: str
    workloads: list[str]
    """These all have the same goal."""
    repeat: int
    scale: float
    database_url: str = ""
    redis_url: str = ""
    pids: dict[str, int] = {}
    """The process ids of servers whose CPU counts as the engine's."""


class Outcome(msgspec.Struct):
    repeats: list[Figures] = []
    failure: str | None = None


def run(plan: MeasurementPlan, wrapper: tuple[str, ...] = ()) -> dict[str, Outcome]:
    """Run the child process.

    If it fails, the results of the workloads that it finished are kept.
    """
    timeout = _TIMEOUT_SECONDS * max(1, plan.scale) * (1 + plan.repeat * len(plan.workloads))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcomes")
        path.write_text("{}")
        command = [*wrapper, sys.executable, "-m", __name__, path, msgspec.json.encode(plan)]
        with subprocess.Popen(command, stdout=sys.stderr, process_group=0) as child:
            try:
                ending = f"Its process ended with status {child.wait(timeout)}: see above."
            except subprocess.TimeoutExpired:
                ending = f"It took over {timeout:.0f} s."
            finally:
                with suppress(ProcessLookupError):
                    # This also kills its worker and its server.
                    os.killpg(child.pid, signal.SIGKILL)
        found = msgspec.json.decode(path.read_bytes(), type=dict[str, Outcome])
    return {workload: found.get(workload) or Outcome(failure=ending) for workload in plan.workloads}


async def _measure(plan: MeasurementPlan, path: Path) -> None:
    config, outcomes = ENGINES[plan.engine], {}
    timeout = _TIMEOUT_SECONDS * max(1, plan.scale)

    def save(workload: str, outcome: Outcome) -> None:
        outcomes.setdefault(workload, outcome)
        path.write_bytes(msgspec.json.encode(outcomes))

    async def repeats(workload: str) -> Outcome:
        outcome = Outcome()
        try:
            async with asyncio.timeout(timeout * plan.repeat):
                async for figures in WORKLOADS[workload].measure(engine, plan.scale):
                    outcome.repeats.append(figures)
                    if len(outcome.repeats) == plan.repeat or workload in config.once:
                        break
        except Exception as error:
            traceback.print_exc()
            return Outcome(failure=describe_error(error))
        return outcome

    goal, options = WORKLOADS[plan.workloads[0]].goal, dict.fromkeys(config.options, True)
    try:
        running = importlib.import_module(f"benchmarks.{config.module}").running
        async with (
            asyncio.timeout(timeout) as starting,
            running(plan.database_url, plan.redis_url, goal, **options) as engine,
        ):
            engine.pids |= plan.pids
            await seconds_for(engine.in_sequence(1), 1)
            await keep_busy(engine, scaled(25, plan.scale), 0.3 * plan.scale)
            starting.reschedule(None)
            for workload in sorted(plan.workloads, key=_ORDER.index):
                save(workload, await repeats(workload))
    except Exception as error:
        traceback.print_exc()
        for workload in plan.workloads:
            save(workload, Outcome(failure=describe_error(error)))


if __name__ == "__main__":
    uvloop.run(_measure(msgspec.json.decode(sys.argv[2], type=MeasurementPlan), Path(sys.argv[1])))
