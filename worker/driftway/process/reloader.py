"""Restart a worker whenever its source is saved, for `dw dev`."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import anyio
from watchfiles import Change, PythonFilter, awatch

from driftway.definition.importing import split_app
from driftway.model.config.settings import DEV_FILE
from driftway.process import terminal
from driftway.process.child import ChildWorker
from driftway.process.worker_spec import WorkerSpec

_STOP_TIMEOUT_SECONDS = 10
_IGNORED = (DEV_FILE.parent.name, "site-packages", *PythonFilter.ignore_dirs)


class _SourceFilter(PythonFilter):
    """Filters by the path below the watched folder, which may itself be in an ignored folder."""

    def __init__(self, folders: Sequence[Path]) -> None:
        super().__init__()
        self._ignore_dirs = set(_IGNORED)
        self._folders = folders

    def __call__(self, change: Change, path: str) -> bool:
        file = Path(path)
        return any(
            super(_SourceFilter, self).__call__(change, str(file.relative_to(folder)))
            for folder in self._folders
            if file.is_relative_to(folder)
        )


def _folders_to_watch(app: str) -> list[Path]:
    here = Path.cwd()
    beside = {(here / part).resolve().parent for part in split_app(app)}
    return [here, *(f for f in sorted(beside) if f.is_dir() and not f.is_relative_to(here))]


class Reloader:
    """Owns the worker process of `dw dev`, and replaces it when a Python file changes.

    Only a new process is sure to hold no old code. A broken app also ends only that process.
    """

    def __init__(self, spec: WorkerSpec) -> None:
        self._spec = spec
        self._child: ChildWorker | None = None
        self._stopping = asyncio.Event()
        self._interrupted = asyncio.Event()
        """Set when a file is saved, or when the reloader is stopped."""

    def stop(self) -> None:
        self._stopping.set()
        self._stop_child()

    def _stop_child(self) -> None:
        self._interrupted.set()
        if self._child is not None:
            self._child.stop()
            # Kill it if it does not stop: the edit may be a fix for code that blocks the loop.
            asyncio.get_running_loop().call_later(_STOP_TIMEOUT_SECONDS, self._child.process.kill)

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._watch)
            while not self._stopping.is_set():
                self._interrupted.clear()
                self._child = ChildWorker(self._spec, lambda snapshot: None)
                await self._child.wait()
                if not self._interrupted.is_set():
                    terminal.note("The worker has ended. Save a Python file to start it again.")
                await self._interrupted.wait()

    async def _watch(self) -> None:
        folders = _folders_to_watch(self._spec.app)
        async for changes in awatch(
            *folders,
            watch_filter=_SourceFilter(folders),
            stop_event=self._stopping,
            ignore_permission_denied=True,
        ):
            files = sorted({Path(path) for _, path in changes})
            for file in files:
                # Python validates bytecode by size and whole seconds, so it can miss a quick edit.
                for compiled in file.parent.glob("__pycache__/*.pyc"):
                    if compiled.name.startswith(f"{file.stem}."):
                        compiled.unlink(missing_ok=True)
            terminal.note(f"{files[0].name} changed. Reloading.")
            self._stop_child()
