"""A worker that starts again whenever its source is saved, for `dw dev`."""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import anyio
from watchfiles import Change, PythonFilter, awatch

from driftway.cli import output
from driftway.cli.child import Child
from driftway.cli.job import Job
from driftway.model.config.settings import DEV_FILE

_PATIENCE_SECONDS = 10
_IGNORED = (DEV_FILE.parent.name, "site-packages", *PythonFilter.ignore_dirs)


class _Sources(PythonFilter):
    """Judges by the path below the folder, since the project may itself be in an ignored one."""

    def __init__(self, folders: Sequence[Path]) -> None:
        super().__init__()
        self._ignore_dirs = set(_IGNORED)
        self._folders = folders

    def __call__(self, change: Change, path: str) -> bool:
        file = Path(path)
        return any(
            super(_Sources, self).__call__(change, str(file.relative_to(folder)))
            for folder in self._folders
            if file.is_relative_to(folder)
        )


def _folders(app: str) -> list[Path]:
    here = Path.cwd()
    beside = (here / app.strip()).resolve().parent
    return [here, beside] if beside.is_dir() and not beside.is_relative_to(here) else [here]


class Reloader:
    """Only a new process is sure to have no old code, and a broken app then ends only that."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._child: Child | None = None
        self._stopping = asyncio.Event()
        self._woken = asyncio.Event()
        """By a save, or a stop."""

    def stop(self) -> None:
        self._stopping.set()
        self._wake()

    def _wake(self) -> None:
        self._woken.set()
        if self._child is not None:
            self._child.stop()
            # The edit may be the cure for code that blocks the loop, and so never hears a stop.
            asyncio.get_running_loop().call_later(_PATIENCE_SECONDS, self._child.process.kill)

    async def run(self) -> None:
        async with anyio.create_task_group() as group:
            group.start_soon(self._watch)
            while not self._stopping.is_set():
                self._woken.clear()
                self._child = Child(self._job, lambda reading: None)
                await self._child.wait()
                if not self._woken.is_set():
                    output.note("The worker has ended. Save a Python file to start it again.")
                await self._woken.wait()

    async def _watch(self) -> None:
        folders = _folders(self._job.app)
        async for changes in awatch(
            *folders,
            watch_filter=_Sources(folders),
            stop_event=self._stopping,
            ignore_permission_denied=True,
        ):
            files = sorted({Path(path) for _, path in changes})
            for file in files:
                # Bytecode is judged by size and whole seconds, and so can miss a quick edit.
                for compiled in file.parent.glob("__pycache__/*.pyc"):
                    if compiled.name.startswith(f"{file.stem}."):
                        compiled.unlink(missing_ok=True)
            output.note(f"{files[0].name} changed. Reloading.")
            self._wake()
