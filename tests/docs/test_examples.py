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
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from tests.docs.manual import MANUAL, blocks, title
from tests.space import PATIENCE, Space, WorkerProcess

RUN = ("python", "console")
SHOWN = ("text", "sh", "json", "sql", "toml", "yaml", "ini", "diff", "dockerfile", "mermaid")
PAGES = [page for page in MANUAL if any(block.language in RUN for block in blocks(page))]
PROGRAMS = {"dw": ["-m", "driftway.cli"], "pytest": ["-m", "pytest"], "python": []}
SERVERS = ("DW_DATABASE_URL", "DW_REDIS_URL")


class Reader:
    def __init__(self, space, monkeypatch, capsys, stack):
        self.space, self.monkeypatch, self.capsys, self.stack = space, monkeypatch, capsys, stack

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
        for text in commands:
            line, _, shown = text.partition("\n")
            program, *args = shlex.split(line, comments=True)
            command = [sys.executable, *PROGRAMS[program], *args]
            if program == "dw" and args[0] == "dev":
                compare(shown, self.dev(command), block)
            else:
                compare(shown, self.finish(command), block)

    def finish(self, command):
        """What it prints. A redirection with `>` is honoured."""
        command, target = (command[:-2], command[-1]) if command[-2] == ">" else (command, None)
        done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE * 2)
        assert done.returncode == 0, done.stdout + done.stderr
        if target is None:
            return done.stdout
        (self.space.folder / target).write_text(done.stdout, "utf-8")
        return ""

    def dev(self, command):
        """What it has printed once its worker is ready. It serves the rest of the page."""
        for name in (*SERVERS, "DW_NAMESPACE"):
            self.monkeypatch.delenv(name)
        process = WorkerProcess(command, self.space.folder, None)
        self.stack.callback(lambda: asyncio.run(process.stop()))
        asyncio.run(process.ready())
        return process.log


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
    monkeypatch.chdir(space.folder)
    monkeypatch.syspath_prepend(space.folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # A page may save one name twice.
    with ExitStack() as stack:
        yield Reader(space, monkeypatch, capsys, stack)
    for file in space.folder.glob("*.py"):
        sys.modules.pop(file.stem, None)


@pytest.mark.parametrize("page", PAGES, ids=title)
def test_every_example_runs_and_prints_what_the_page_shows(page, reader):
    for block in blocks(page):
        if block.language in RUN:
            getattr(reader, block.language)(block)


@pytest.mark.parametrize("page", MANUAL, ids=title)
def test_no_example_escapes_under_another_label(page):
    assert [block for block in blocks(page) if block.language not in (*RUN, *SHOWN)] == []
