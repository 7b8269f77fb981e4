"""The workloads and their targets. Every result is checked."""

import asyncio
import random
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, NamedTuple

import psutil

from benchmarks.engine import Engine, Goal, Replaying
from benchmarks.support import expect, scaled

IN_FLIGHT = 200
LONG = 1000
MB = 1_000_000

Figures = dict[str, float]
"""One repeat's measurements. The main one is "value", and the others are details."""


async def seconds_for(call: Awaitable[int], expected: int) -> float:
    began = time.perf_counter()
    expect(await call, expected)
    return time.perf_counter() - began


def _cpu_seconds(pid: int) -> float:
    """Return the CPU seconds of a process and its descendants, including those that have exited."""
    root, total = psutil.Process(pid), 0.0
    for process in (root, *root.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:4])
    return total


def cpu_by_part(pids: dict[str, int]) -> Figures:
    parts = {part: _cpu_seconds(pid) for part, pid in pids.items()}
    return {"client": time.process_time(), **parts}


async def keep_busy(engine: Engine, in_flight: int, seconds: float) -> int:
    """Keep `in_flight` runs going for `seconds`, let the last ones finish, and count them all."""
    began = time.perf_counter()

    async def keep_one_in_flight() -> int:
        finished = 0
        while not finished or time.perf_counter() - began < seconds:
            await seconds_for(engine.in_sequence(3), 3)
            finished += 1
        return finished

    return sum(await asyncio.gather(*(keep_one_in_flight() for _ in range(in_flight))))


async def throughput(engine: Engine, scale: float) -> AsyncIterator[Figures]:
    """Measure runs per second. The details are each process's milliseconds of CPU per run."""
    while True:
        before, began = cpu_by_part(engine.pids), time.perf_counter()
        runs = await keep_busy(engine, min(IN_FLIGHT, scaled(IN_FLIGHT, scale)), 4 * scale)
        rate = runs / (time.perf_counter() - began)
        after = cpu_by_part(engine.pids)
        yield {"value": rate} | {part: 1000 * (after[part] - before[part]) / runs for part in after}


async def _pause(least: float) -> None:
    # Jitter avoids syncing with a worker's polling.
    await asyncio.sleep(least + random.random() * 0.005)


async def latency(engine: Engine, scale: float) -> AsyncIterator[Figures]:
    while True:
        samples = []
        for _ in range(scaled(100, scale)):
            await _pause(0)
            samples.append(await seconds_for(engine.in_sequence(3), 3))
        yield {"value": statistics.median(samples) * 1000}


async def long_run(engine: Engine, scale: float) -> AsyncIterator[Figures]:
    steps = scaled(LONG, scale)
    while True:
        yield {"value": await seconds_for(engine.in_sequence(steps), steps)}


async def fan_out(engine: Engine, scale: float) -> AsyncIterator[Figures]:
    width = scaled(LONG, scale)
    while True:
        yield {"value": await seconds_for(engine.at_once(width), width)}


async def signal_latency(engine: Engine, scale: float) -> AsyncIterator[Figures]:
    while True:
        samples = []
        for _ in range(scaled(30, scale)):
            wake = await engine.waiting()
            await _pause(0.05)
            samples.append(await seconds_for(wake(), 1))
        yield {"value": statistics.median(samples) * 1000}


async def replay(engine: Replaying, scale: float) -> AsyncIterator[Figures]:
    steps = scaled(LONG, scale)
    again = await engine.recorded(steps)
    await asyncio.sleep(2 * scale)  # Let a server finish its background work.
    while True:
        yield {"value": steps / await seconds_for(again(), steps)}


async def idle(engine: Engine, scale: float) -> AsyncIterator[Figures]:
    pid = engine.pids["worker"]
    await asyncio.sleep(scale)
    before, began = _cpu_seconds(pid), time.perf_counter()
    await asyncio.sleep(5 * scale)
    share = (_cpu_seconds(pid) - before) / (time.perf_counter() - began)
    yield {"value": psutil.Process(pid).memory_info().rss / MB, "cpu": 100 * share}


class Workload(NamedTuple):
    letter: str
    """A short form of its name, for `--only`."""
    title: str
    unit: str
    goal: Goal
    measure: Callable[[Any, float], AsyncIterator[Figures]]
    """Yields the measurements of one repeat each time it is advanced."""
    leads: dict[str, float]
    """The targets: how many times better than the "best" peer, or than a named one."""


WORKLOADS = {
    "throughput": Workload(
        "A",
        f"Throughput: 3 activities, {IN_FLIGHT} runs in flight",
        "runs/s",
        "throughput",
        throughput,
        {"restate": 3, "absurd": 6.5},
    ),
    "latency": Workload(
        "B", "Latency: 3 activities, one run, median", "ms", "latency", latency, {"best": 2}
    ),
    "sequence": Workload(
        "C", f"{LONG:,} activities in sequence", "s", "latency", long_run, {"best": 2}
    ),
    "fan-out": Workload("D", f"{LONG:,} activities at once", "s", "latency", fan_out, {"best": 4}),
    "signal": Workload(
        "E", "Signal to result, median", "ms", "latency", signal_latency, {"best": 2}
    ),
    "replay": Workload("F", "Replay", "activities/s", "latency", replay, {"best": 50}),
    "routing": Workload(
        "G",
        "Throughput with activities on another worker",
        "runs/s",
        "routing",
        throughput,
        {"best": 15},
    ),
    "idle": Workload("I", "Idle worker", "MB", "latency", idle, {}),
}
IDLE_MB = 60
IDLE_PERCENT = 1
