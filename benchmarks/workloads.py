"""The workloads. Every result is checked."""

import asyncio
import random
import statistics
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from benchmarks.engine import Engine, Goal

IN_FLIGHT = 200
LONG = 1000


async def seconds_for(call: Awaitable[int], expected: int) -> float:
    began = time.perf_counter()
    if (count := await call) != expected:
        raise AssertionError(f"The workflow counted {count}, not {expected}.")
    return time.perf_counter() - began


async def throughput(engine: Engine, seconds: float = 5) -> float:
    began = time.perf_counter()

    async def keep_one_in_flight() -> int:
        finished = 0
        while time.perf_counter() - began < seconds:
            await seconds_for(engine.in_sequence(3), 3)
            finished += 1
        return finished

    counts = await asyncio.gather(*(keep_one_in_flight() for _ in range(IN_FLIGHT)))
    return sum(counts) / (time.perf_counter() - began)


async def _pause(least: float) -> None:
    await asyncio.sleep(least + random.random() * 0.005)  # Never in step with a worker's polling.


async def latency(engine: Engine) -> float:
    samples = []
    for _ in range(200):
        await _pause(0)
        samples.append(await seconds_for(engine.in_sequence(3), 3))
    return statistics.median(samples) * 1000


async def long_run(engine: Engine) -> float:
    return await seconds_for(engine.in_sequence(LONG), LONG)


async def fan_out(engine: Engine) -> float:
    return await seconds_for(engine.at_once(LONG), LONG)


async def signal_latency(engine: Engine) -> float:
    samples = []
    for _ in range(30):
        wake = await engine.waiting()
        await _pause(0.05)
        samples.append(await seconds_for(wake(), 1))
    return statistics.median(samples) * 1000


class Workload(NamedTuple):
    title: str
    unit: str
    goal: Goal
    measure: Callable[[Engine], Awaitable[float]]


WORKLOADS = {
    "A": Workload(f"3 activities, {IN_FLIGHT} runs in flight", "runs/s", "throughput", throughput),
    "B": Workload("3 activities, one run at a time, median", "ms", "latency", latency),
    "C": Workload(f"{LONG:,} activities in sequence", "s", "latency", long_run),
    "D": Workload(f"{LONG:,} activities at once", "s", "latency", fan_out),
    "E": Workload("signal to result, median", "ms", "latency", signal_latency),
}
