"""One engine on some workloads, in a process of its own, which is also that engine's client."""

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

from benchmarks.entrants import ENTRANTS
from benchmarks.figures import cause, scaled
from benchmarks.workloads import WORKLOADS, Figures, keep_busy, seconds_for

_PATIENCE = 90
"""Seconds for a start, or for one repeat."""
_ORDER = "IBEFCDAG"
"""The quiet ones go first, before any work is left running in the background."""


class Trial(msgspec.Struct):
    entrant: str
    letters: list[str]
    """They have the same goal."""
    repeat: int
    scale: float
    database_url: str = ""
    redis_url: str = ""
    pids: dict[str, int] = {}
    """Of servers whose CPU counts as the engine's."""


class Outcome(msgspec.Struct):
    repeats: list[Figures] = []
    failure: str | None = None


def run(trial: Trial, wrapper: tuple[str, ...] = ()) -> dict[str, Outcome]:
    """Whatever becomes of the process, the workloads that it finished are kept."""
    patience = _PATIENCE * max(1, trial.scale) * (1 + trial.repeat * len(trial.letters))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "outcomes")
        path.write_text("{}")
        command = [*wrapper, sys.executable, "-m", __name__, path, msgspec.json.encode(trial)]
        with subprocess.Popen(command, stdout=sys.stderr, process_group=0) as child:
            try:
                ending = f"Its process ended with status {child.wait(patience)}: see above."
            except subprocess.TimeoutExpired:
                ending = f"It took over {patience:.0f} s."
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)  # With its worker and its server.
        found = msgspec.json.decode(path.read_bytes(), type=dict[str, Outcome])
    return {letter: found.get(letter) or Outcome(failure=ending) for letter in trial.letters}


async def _measure(trial: Trial, path: Path) -> None:
    entrant, outcomes = ENTRANTS[trial.entrant], {}
    patience = _PATIENCE * max(1, trial.scale)

    def keep(letter: str, outcome: Outcome) -> None:
        outcomes.setdefault(letter, outcome)
        path.write_bytes(msgspec.json.encode(outcomes))

    async def repeats(letter: str) -> Outcome:
        outcome = Outcome()
        try:
            async with asyncio.timeout(patience * trial.repeat):
                async for figures in WORKLOADS[letter].measure(engine, trial.scale):
                    outcome.repeats.append(figures)
                    if len(outcome.repeats) == trial.repeat or letter in entrant.once:
                        break
        except Exception as error:
            traceback.print_exc()
            return Outcome(failure=cause(error))
        return outcome

    goal, options = WORKLOADS[trial.letters[0]].goal, dict.fromkeys(entrant.options, True)
    try:
        running = importlib.import_module(f"benchmarks.{entrant.module}").running
        async with (
            asyncio.timeout(patience) as starting,
            running(trial.database_url, trial.redis_url, goal, **options) as engine,
        ):
            engine.pids |= trial.pids
            await seconds_for(engine.in_sequence(1), 1)
            await keep_busy(engine, scaled(25, trial.scale), 0.3 * trial.scale)
            starting.reschedule(None)
            for letter in sorted(trial.letters, key=_ORDER.index):
                keep(letter, await repeats(letter))
    except Exception as error:
        traceback.print_exc()
        for letter in trial.letters:
            keep(letter, Outcome(failure=cause(error)))


if __name__ == "__main__":
    uvloop.run(_measure(msgspec.json.decode(sys.argv[2], type=Trial), Path(sys.argv[1])))
