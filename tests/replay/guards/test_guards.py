"""I/O, threads and subprocesses are stopped in workflow code, and nowhere else."""

import asyncio
import logging
import os
import socket
import subprocess
import sys
import tempfile
import threading
import timeit
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from driftway.replay.guards.callers import ForbiddenCallError
from driftway.workflow import Workflow, now, query, side_effect, wait_condition
from tests.replay.support import block_of, line_at, work

# Each would leave the file behind, or touches nothing but that path.
ATTEMPTS = {
    "open": ("use files", lambda path: Path(path).write_text("x")),
    "mkdir": ("use files", lambda path: Path(path).mkdir()),
    "socket": ("use the network", lambda path: socket.socket(socket.AF_UNIX).bind(path)),
    "stream": ("use the network", lambda path: asyncio.open_unix_connection(path)),
    "run": ("a process", lambda path: subprocess.run(["touch", path])),
    "capture": ("a process", lambda path: subprocess.check_output(["touch", path])),
    "system": ("a process", lambda path: os.system(f"touch {path}")),
    "exec": ("a process", lambda path: asyncio.create_subprocess_exec("touch", path)),
    "thread": ("use threads", lambda path: threading.Thread(target=Path(path).touch).start()),
    "pool": ("use threads", lambda path: ThreadPoolExecutor().submit(Path(path).touch)),
    "to_thread": ("use threads", lambda path: asyncio.to_thread(Path(path).touch)),
}


class Tries(Workflow):
    async def handle(self, attempt, path):
        try:
            await ATTEMPTS[attempt][1](path)
        except Exception:
            return "swallowed"


@pytest.mark.parametrize("attempt", ATTEMPTS)
def test_attempt_is_stopped_and_blocks_with_its_line_and_the_cure(start, tmp_path, attempt):
    block = block_of(start, Tries, attempt, str(tmp_path / "made"))
    assert block.error == "ForbiddenCallError"
    assert ATTEMPTS[attempt][0] in block.message
    assert "Move that work into an activity" in block.message
    assert "path" in line_at(block)
    assert block.location.rpartition(":")[0].endswith("test_guards.py")
    assert list(tmp_path.iterdir()) == []


def test_imports_logging_and_warnings_work(start, tmp_path, monkeypatch):
    class Imports(Workflow):
        async def handle(self):
            import zoneinfo

            import first_used_in_a_workflow
            import pydantic
            import yaml

            zoneinfo.available_timezones()
            model = pydantic.create_model("Item", count=(int, ...))
            warnings.warn("Careful", stacklevel=1)
            log.warning("Here", stack_info=True)
            return [first_used_in_a_workflow.TABLE, model(**yaml.safe_load("count: 2")).count]

    source = "import pathlib\nTABLE = pathlib.Path(__file__).read_text()[:6]\n"
    (tmp_path / "first_used_in_a_workflow.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "first_used_in_a_workflow", raising=False)
    log, handler = logging.Logger("own"), logging.FileHandler(tmp_path / "log", delay=True)
    log.addHandler(handler)
    with pytest.warns(UserWarning, match="Careful"):
        assert start(Imports).result == ["import", 2]
    handler.close()
    assert "Here" in (tmp_path / "log").read_text()


PROBES = {
    "exists": lambda path: Path(path).exists(),
    "isdir": os.path.isdir,
    "getsize": os.path.getsize,
    "islink": os.path.islink,
    "access": lambda path: os.access(path, os.R_OK),
    "times": lambda path: os.times(),
}


@pytest.mark.parametrize("probe", PROBES)
def test_looking_at_a_file_or_the_process_clock_blocks(start, tmp_path, probe):
    class Looks(Workflow):
        async def handle(self, probe, path):
            PROBES[probe](path)

    block = block_of(start, Looks, probe, str(tmp_path))
    assert (block.error, "side_effect()" in block.message) == ("ForbiddenCallError", True)
    assert os.stat in os.supports_follow_symlinks


def test_timeit_gives_the_turns_time(start):
    class Times(Workflow):
        async def handle(self):
            return vars(timeit)["default_timer"]() == now().timestamp()

    assert start(Times).result is True


def test_side_effect_may_read_a_file(start, tmp_path):
    class Reads(Workflow):
        async def handle(self, path):
            return side_effect(Path(path).read_text)

    (tmp_path / "region").write_text("eu")
    assert start(Reads, str(tmp_path / "region")).result == "eu"


def test_query_that_does_io_fails_alone(start):
    class Peeks(Workflow):
        @query
        def peek(self):
            return Path(__file__).read_text()

        async def handle(self):
            await work("a")

    run = start(Peeks)
    with pytest.raises(ForbiddenCallError):
        run.query("peek")
    assert run.finish().result is None


def test_clean_up_of_an_evicted_run_does_no_io(start, tmp_path):
    class Tidies(Workflow):
        async def handle(self, path):
            try:
                await wait_condition(lambda: False)
            finally:
                Path(path).touch()

    start(Tidies, str(tmp_path / "made")).evict()
    assert list(tmp_path.iterdir()) == []


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_finalizer_that_happens_to_run_in_a_turn_is_not_blamed_on_it(start, tmp_path):
    others = [tempfile.TemporaryDirectory(dir=tmp_path)]

    class Drops(Workflow):
        async def handle(self):
            others.clear()

    assert (start(Drops).result, list(tmp_path.iterdir())) == (None, [])


def test_other_threads_do_io_during_a_turn(start, tmp_path):
    entered, written = threading.Event(), threading.Event()

    class Slow(Workflow):
        async def handle(self):
            entered.set()
            return written.wait(30)

    def write():
        entered.wait(30)
        (tmp_path / "made").touch()
        written.set()

    thread = threading.Thread(target=write)
    thread.start()
    assert start(Slow).result is True
    thread.join()
