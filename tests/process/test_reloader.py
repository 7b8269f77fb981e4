import asyncio
import os

import pytest

from driftway.client import Client
from tests.space import DW, WorkerProcess, until

pytestmark = pytest.mark.anyio

APP = """
from driftway.workflow import Workflow
from words import WORD

class Says(Workflow):
    async def handle(self) -> str:
        return WORD
"""


@pytest.mark.long
async def test_dev_reloads_on_save_and_outlives_a_syntax_error(tmp_path, monkeypatch):
    def save(text):
        draft = tmp_path / "words.draft"
        draft.write_text(text)
        os.utime(draft, (10**9, 10**9))  # As for two saves within a second.
        draft.replace(tmp_path / "words.py")

    async def said():
        async with Client() as client:
            return await (await client.start("Says")).result(timeout=30)

    monkeypatch.chdir(tmp_path)
    (tmp_path / "app.py").write_text(APP)
    save("WORD = 'one'")
    dev = WorkerProcess([*DW, "dev", "app"], tmp_path, None)
    try:
        await dev.ready()
        assert await said() == "one"

        save("WORD = (")
        await until(lambda: "Save a Python file" in dev.log)
        assert "SyntaxError" in dev.log and "words.py" in dev.log
        waiting = asyncio.create_task(said())

        save("WORD = 'two'")
        await dev.ready(2)
        assert await waiting == "two"
    finally:
        await dev.stop()
