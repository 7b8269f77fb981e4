"""Spread the trials over several processes."""

import asyncio
import logging
import multiprocessing
import secrets
import tempfile
import warnings
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.progress import track

from benchmarks.edits import trials
from benchmarks.edits.drawing import Edit
from benchmarks.edits.scenarios import APPLICATIONS
from benchmarks.edits.trials import Place, Verdict
from driftway.devserver import ServerUrls


def _run(work: Callable[..., Coroutine[None, None, object]], *args: object) -> object:
    # Blocked runs are expected here. Each would be logged, and may drop a coroutine as it stops.
    logging.disable()
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    try:
        return asyncio.run(work(*args))
    except Exception as error:
        for edit in args:
            if isinstance(edit, Edit):
                error.add_note(f"The edit was {edit.kind} in {edit.application}:\n{edit.diff()}")
        raise


def measure(servers: ServerUrls, edits: Sequence[Edit], jobs: int) -> tuple[list[Verdict], int]:
    """Return the verdict on each edit, and the number of runs that were waiting."""
    edited = {edit.application for edit in edits}
    applications = [application for application in APPLICATIONS if application.name in edited]
    with tempfile.TemporaryDirectory() as folder:
        place = Place(servers, f"edits_{secrets.token_hex(4)}", Path(folder))
        pool = ProcessPoolExecutor(jobs, multiprocessing.get_context("spawn"))
        try:
            prepared = list(pool.map(partial(_run, trials.prepare, place), applications))
            snapshots = {snapshot.application.name: snapshot for snapshot in prepared}
            each = [snapshots[edit.application] for edit in edits]
            tried = pool.map(partial(_run, trials.try_edit, place), each, edits)
            console = Console(stderr=True)
            shown = track(tried, "Edits", len(edits), console=console, transient=True)
            return list(shown), sum(len(snapshot.points) for snapshot in prepared)
        finally:
            pool.shutdown(cancel_futures=True)
            asyncio.run(trials.remove_namespaces(place))
