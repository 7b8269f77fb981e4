"""Follows each page as a reader would: from the top, in an empty folder, on real servers.

CONTRIBUTING.md says what each kind of block means.
"""

import asyncio
import doctest
import importlib
import os
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.docs.manual import MANUAL, blocks, title
from tests.space import PATIENCE, Space, WorkerProcess

RUN = ("python", "console", "diff")
SHOWN = ("text", "sh", "json", "sql", "toml", "yaml", "ini", "dockerfile", "mermaid")
PAGES = [page for page in MANUAL if any(block.language in RUN for block in blocks(page))]
SLOW = (
    "activities",
    "celery",
    "debugging",
    "django",
    "encryption",
    "flow-control",
    "interceptors",
    "lock",
    "look-ahead",
    "messages",
    "releases",
    "rollouts",
    "schedules",
    "sqlalchemy",
    "streams",
    "testing",
)
PROGRAMS = {"dw": ["-m", "driftway.cli"], "pytest": ["-m", "pytest"], "python": []}
STATUS = "echo $?"
SERVERS = ("DW_DATABASE_URL", "DW_REDIS_URL")


class Reader:
    def __init__(self, space, monkeypatch, capsys, stack):
        self.space, self.monkeypatch, self.capsys, self.stack = space, monkeypatch, capsys, stack
        self.jobs = []

    def python(self, block):
        named = re.match(r"# (\w+\.py)\n", block.text)
        file = self.space.folder / (named[1] if named else f"line_{block.line}.py")
        file.write_text(block.text, "utf-8")
        sys.modules.pop(file.stem, None)
        importlib.invalidate_caches()
        names = runpy.run_path(str(file), run_name="__main__")
        printed = self.capsys.readouterr().out
        assert not (tests := [name for name in names if name.startswith("test_")]) or named, (
            f"Nothing runs {tests}. Name the file, and run pytest on it in a console block."
        )
        compare(block.output, printed, block)

    def console(self, block):
        before, *commands = re.split(r"^\$ ", block.text, flags=re.MULTILINE)
        assert commands and not before, f"line {block.line}: begin each command with '$ '"
        for text, after in pairwise([*commands, ""]):
            line, _, shown = text.partition("\n")
            program, *args = shlex.split(line, comments=True)
            if program == "export":
                self.monkeypatch.setenv(*args[0].split("=", 1))
            elif program == "kill":
                asyncio.run(self.jobs[int(args[0].removeprefix("%")) - 1].stop())
            elif line != STATUS:
                command = [sys.executable, *PROGRAMS[program], *args]
                if program == "dw" and args[0] == "dev":
                    compare(shown, self.dev(command), block)
                elif args[-1] == "&":
                    self.background(command[:-1])
                else:
                    status = int(after.removeprefix(STATUS)) if after.startswith(STATUS) else 0
                    compare(shown, self.finish(command, status), block)

    def diff(self, block):
        head, *lines = block.text.splitlines(keepends=True)
        file = self.space.folder / head.removeprefix("--- ").strip()
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        text = file.read_text("utf-8")
        assert text.count(old) == 1, f"The diff at line {block.line} does not fit."
        file.write_text(text.replace(old, new), "utf-8")

    def background(self, command):
        self.jobs.append(process := WorkerProcess(command, self.space.folder, None))
        self.stack.callback(lambda: asyncio.run(process.stop()))
        return asyncio.run(process.ready())

    def finish(self, command, status):
        """What it prints. A redirection with `>` is honoured."""
        command, target = (command[:-2], command[-1]) if command[-2] == ">" else (command, None)
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE * 2)
        assert done.returncode == status, done.stdout + done.stderr
        if target is None:
            return done.stdout
        (self.space.folder / target).write_text(done.stdout, "utf-8")
        return ""

    def dev(self, command):
        """What it has printed once its worker is ready. It serves the rest of the page."""
        for name in (*SERVERS, "DW_NAMESPACE"):
            self.monkeypatch.delenv(name)
        return self.background(command).log


def compare(shown, printed, block):
    loosely = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    same = doctest.OutputChecker().check_output(shown, printed, loosely)
    assert same, f"The block at line {block.line} shows:\n{shown}\nIt printed:\n{printed}"


@pytest.fixture
def space(shared_servers):
    """Not in `tmp_path`: under root, `dw dev` would leave its data outside so private a folder."""
    with TemporaryDirectory() as name, Space(shared_servers, Path(name)) as space:
        space.folder.chmod(0o755)
        yield space


@pytest.fixture
def reader(space, monkeypatch, capsys):
    for name, value in space.env().items():
        if name.startswith("DW_"):
            monkeypatch.setenv(name, value)
    for name in SERVERS:
        monkeypatch.setenv(name.replace("DW_", "DW_TEST_"), os.environ[name])
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")
    monkeypatch.chdir(space.folder)
    monkeypatch.syspath_prepend(space.folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # A page may save one name twice.
    with ExitStack() as stack:
        yield Reader(space, monkeypatch, capsys, stack)
    for file in space.folder.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=pytest.mark.long) if page.stem in SLOW else page for page in PAGES],
    ids=title,
)
@pytest.mark.timeout(600)
def test_every_example_runs_and_prints_what_the_page_shows(page, reader):
    for block in blocks(page):
        if block.language in RUN:
            getattr(reader, block.language)(block)


@pytest.mark.parametrize("page", MANUAL, ids=title)
def test_no_example_escapes_under_another_label(page):
    assert [block for block in blocks(page) if block.language not in (*RUN, *SHOWN)] == []
