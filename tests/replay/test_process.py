"""The process is patched by its first turn, and not by importing Driftway."""

import subprocess
import sys
from pathlib import Path

PROGRAM = """
import asyncio, gc, os, sys, time

def parts():
    functions = asyncio.gather, asyncio.wait_for, asyncio.Semaphore.acquire
    return [
        *(function.__code__ for function in functions),
        asyncio.TaskGroup.__new__, os.urandom, type(time), len(gc.callbacks), len(hooks),
    ]

hooks = []
sys.addaudithook(lambda event, args: event == "sys.addaudithook" and hooks.append(event))
plain = parts()
import driftway.worker
from tests.replay.driver import Run
from tests.replay.loop.test_eviction import Swallows
print([now == before for now, before in zip(parts(), plain)].count(False), "patched")
Run(Swallows).start("step").evict()
print([now == before for now, before in zip(parts(), plain)].count(True), "not patched")
"""


def test_nothing_is_patched_until_a_workflow_runs():
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, cwd=root)
    assert done.stdout.splitlines() == ["0 patched", "0 not patched"], done.stderr
