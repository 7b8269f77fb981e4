import asyncio
import json
import os
import pty
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from tests.cli.support import CONTROLS, HOSTILE, install_shop
from tests.space import DW, until

pytestmark = pytest.mark.anyio


async def holding(space, client, how, *options):
    worker = await space.spawn(install_shop(space.folder), *options)
    run = await client.start("Holds", how)
    await until((space.folder / "holding").exists)
    return worker, run


async def test_logs_are_json_lines_and_sigterm_lets_an_activity_finish(space, client):
    worker, run = await holding(space, client, "in a thread")
    await (await client.start("Logs", HOSTILE, id="loud")).result()
    worker.send(signal.SIGTERM)
    await until(lambda: "Stopping" in worker.log)
    (space.folder / "go").touch()

    assert await worker.exited() == 0
    assert "ActivityCompleted" in [event.type for event in await run.history()]
    entries = {entry["event"]: entry for entry in map(json.loads, worker.log.splitlines())}
    assert entries[f"From the workflow: {HOSTILE}"]["workflow_id"] == "loud"
    assert entries[HOSTILE]["level"] == "error" and "ValueError" in entries[HOSTILE]["exception"]
    assert not set(worker.log) & set(CONTROLS)


async def test_a_second_signal_exits_even_while_the_loop_is_blocked(space, client):
    worker, _ = await holding(space, client, "on the loop")
    while worker.process.poll() is None:
        worker.send(signal.SIGINT)
        await asyncio.sleep(0.05)
    assert worker.process.returncode == 130
    assert "Traceback" not in worker.log


async def test_a_thread_that_never_ends_does_not_keep_a_drained_worker(space, client):
    worker, _ = await holding(space, client, "in a thread", "--drain", "0")
    await worker.stop()


async def test_logs_on_a_terminal_are_readable_and_cannot_be_forged(space, client):
    screen, terminal = pty.openpty()
    command, env = [*DW, "worker", install_shop(space.folder)], space.env() | {"NO_COLOR": "1"}

    def read_all():
        shown = b""
        with (
            os.fdopen(screen, "rb", buffering=0) as file,
            suppress(OSError),
        ):  # Linux ends with EIO.
            while data := file.read(65536):
                shown += data
        return shown.decode().replace("\r\n", "\n")

    with subprocess.Popen(command, cwd=space.folder, env=env, stderr=terminal) as worker:
        os.close(terminal)
        reading = asyncio.create_task(asyncio.to_thread(read_all))
        try:
            await (await client.start("Logs", HOSTILE)).result(timeout=30)
        finally:
            worker.terminate()
        shown = await reading

    assert re.search(r"^\d\d:\d\d:\d\d info +Worker is ready", shown, re.MULTILINE)
    assert r"From the workflow: [bold red]x[/] \u001b[2J" in shown
    assert "    | ValueError: [bold red]" in shown
    assert not set(shown) & set(CONTROLS)
    assert not re.search("^12:00:00 info +forged", shown, re.MULTILINE)


def test_an_app_that_does_not_import_keeps_the_users_traceback(space):
    done = space.dw("worker", space.write("broken", "import json\njson.loads(settings)\n"))
    assert done.returncode == 2
    assert re.findall(r'File ".*/(.*)", line (\d)', done.stderr) == [("broken.py", "2")]
    assert done.stderr.splitlines()[-1].startswith("Error: broken could not be imported: NameError")


def test_no_migrate_creates_nothing(space):
    done = space.dw("worker", install_shop(space.folder), "--no-migrate")
    [line] = done.stderr.splitlines()
    assert done.returncode == 2 and "has no tables yet" in line
