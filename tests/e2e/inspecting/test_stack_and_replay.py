import asyncio
import os
import pty
import select
import shutil
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from driftway.client import RunBlockedError, RunFailedError, UsageError
from driftway.release import replay_locally
from tests.e2e.inspecting import stuck
from tests.space import DW, PATIENCE, Space, until

SOURCE = Path(stuck.__file__).read_text()
SHORT_LIMIT = "from driftway.worker.workflows.watchdog import WATCHDOG\nWATCHDOG.seconds = 1\n"
SECOND_STEP = "second = await double(first)"


@pytest.fixture(scope="module")
def served(shared_servers, tmp_path_factory):
    with Space(shared_servers, tmp_path_factory.mktemp("inspecting")) as space:
        shutil.copy(stuck.__file__, space.folder)
        asyncio.run(space.spawn("stuck"))
        yield space


@pytest.fixture
async def client(served):
    async with served.client() as client:
        yield client


async def waiting_ratio(client, id):
    run = await client.start("Ratio", 3, id=id)

    async def is_waiting():
        return [task.waiting_for for task in (await run.stack()).tasks] == ["a condition"]

    await until(is_waiting)
    return run


async def blocked_ratio(client, id):
    run = await waiting_ratio(client, id)
    await run.signal("divide", 0)
    with pytest.raises(RunBlockedError):
        await run.result(PATIENCE)
    return run


async def test_the_stack_shows_where_each_task_waits_and_for_what(client):
    run = await client.start("Shipment")
    await run.signal("hold", 2)
    await run.signal("hold")
    await run.query("contents")
    body, approval, sleeping, queued = (await run.stack()).tasks

    assert (body.name, body.waiting_for) == ("handle", "Task-1, the activity copy_rows (step 1)")
    assert body.frames[0].source == "await asyncio.gather(self.approval(), copy_rows())"
    [frame] = approval.frames
    line = SOURCE.split("\n").index("        await wait_condition(") + 1
    assert (frame.location, frame.function) == (f"stuck.py:{line}", "Shipment.approval")
    assert frame.source.split("\n")[1:] == ["    lambda: self.approved,", "    timeout=86400,", ")"]
    assert (sleeping.name, sleeping.waiting_for[:12]) == ("signal hold", "a timer, due")
    assert (queued.waiting_for[:5], queued.times_out_at) == ("Lock.", None)

    found = await run.describe()
    assert [timer.purpose for timer in found.pending_timers] == ["condition", "timer"]
    assert approval.waiting_for == "a condition"
    assert abs(approval.times_out_at - found.pending_timers[0].fires_at).total_seconds() < 1
    assert found.waiting_for[1].startswith("a condition, which times out 2")
    assert [f"{handler.kind} {handler.signature}" for handler in found.handlers] == [
        "signal hold(hours: int = 1)",
        "update add(parcel: Parcel, copies: int = 1) -> int",
        "query contents() -> list[Parcel]",
    ]

    async def shows_progress():
        return (await run.describe()).pending_activities[0].progress == {"copied": 41}

    await until(shows_progress)
    await run.terminate()
    assert (await run.stack()).tasks == []
    assert [handler.name for handler in (await run.describe()).handlers] == ["contents"]


async def test_a_blocked_run_has_a_stack_and_its_fault_recurs_locally(client):
    run = await blocked_ratio(client, "blocked")
    stack = await run.stack()
    assert "wait_condition" in stack.tasks[0].frames[0].source
    assert (stack.block.error, stack.replayed) == ("ZeroDivisionError", True)

    found = replay_locally(await run.export(), stuck)
    assert (found.turns, found.stack.block.error) == (3, "ZeroDivisionError")
    assert found.stack.tasks[0].frames[0].source == "return second / self.divisor"


async def test_a_paused_run_has_a_stack_and_a_local_replay_shows_its_next_turn(client):
    run = await waiting_ratio(client, "paused")
    await run.pause()
    await run.signal("divide", 4)
    assert (await run.stack()).tasks[0].waiting_for == "a condition"
    found = replay_locally(await run.export(), stuck)
    assert [entry.summary for entry in found.next_turn] == ["divide(4)", "3.0"]
    assert (await run.describe()).status == "running"


async def test_a_local_replay_runs_a_side_effect_only_if_allowed(client):
    run = await client.start("Stamped")
    with pytest.raises(RunBlockedError):
        await run.result(PATIENCE)
    assert (await run.stack()).block.error == "ZeroDivisionError"
    export = await run.export()
    with pytest.raises(UsageError, match="--side-effects"):
        replay_locally(export, stuck)
    assert replay_locally(export, stuck, side_effects=True).stack.block.error == "ZeroDivisionError"


@pytest.mark.long
async def test_the_stack_shows_where_replay_stops_if_no_worker_can_replay_the_run(space):
    worker = await space.spawn(space.write("before", SOURCE))
    async with space.client() as client:
        await waiting_ratio(client, "r")
    await worker.stop()
    await space.spawn(space.write("after", SOURCE.replace(SECOND_STEP, "second = await weigh(1)")))
    printed = space.dw("workflow:stack", "r").stdout
    assert "in Ratio.handle\n    second = await weigh(1)\n" in printed
    assert "Replay stopped with NondeterminismError" in printed


class Terminal:
    """The user's side of a pseudo-terminal."""

    def __init__(self, descriptor, process):
        self.descriptor, self.process = descriptor, process

    def read(self, end="(Pdb) "):
        """Return what is printed up to the next prompt, or until the program exits."""
        text = ""
        with suppress(OSError):
            while end not in text:
                assert select.select([self.descriptor], [], [], PATIENCE)[0], text
                if not (data := os.read(self.descriptor, 65536)):
                    break
                text += data.decode()
        return text

    def type(self, line):
        os.write(self.descriptor, f"{line}\n".encode())
        return self.read()


@contextmanager
def replay_in_terminal(space, *args):
    ours, theirs = pty.openpty()
    env = {**space.env(), "TERM": "dumb", "HOME": str(space.folder), "PYTHON_BASIC_REPL": "1"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    process = subprocess.Popen(
        [*DW, "workflow:replay", *args], cwd=space.folder, env=env, **streams
    )
    os.close(theirs)
    try:
        yield Terminal(ours, process)
    finally:
        process.kill()
        process.wait()
        os.close(ours)


@pytest.mark.long
async def test_pdb_stops_at_a_step_with_no_time_limit_or_guard_and_then_at_the_fault(
    served, client
):
    await blocked_ratio(client, "stepped")
    app = served.write("impatient", SOURCE + SHORT_LIMIT)
    with replay_in_terminal(served, "stepped", app, "--pdb", "--step", "2") as terminal:
        assert f"-> {SECOND_STEP}" in terminal.read()
        assert "'6!'" in terminal.type("p f'{first}!'")
        assert "None" in terminal.type("p __import__('time').sleep(1.5)")
        assert "Workflows that" in terminal.type("p open('stuck.py').readline()")
        assert "-> await wait_condition" in terminal.type("next")
        assert "'12!'" in terminal.type("p f'{second}!'")
        printed = terminal.type("continue")
        assert "Replayed 3 of 3 turns" in printed
        assert "-> return second / self.divisor" in printed
        assert "(12, 0)" in terminal.type("p second, self.divisor")
        terminal.type("quit")
        assert terminal.process.wait(PATIENCE) == 1

    with replay_in_terminal(served, "stepped", "stuck", "--pdb", "--step", "1") as terminal:
        terminal.read()
        assert "BdbQuit" not in terminal.type("quit")
        assert terminal.process.wait(PATIENCE) == 0


@pytest.mark.long
async def test_a_breakpoint_in_workflow_code_has_no_time_limit_or_guard(served, client):
    await waiting_ratio(client, "breakpoint")
    source = SOURCE.replace(SECOND_STEP, f"breakpoint()\n        {SECOND_STEP}") + SHORT_LIMIT
    with replay_in_terminal(served, "breakpoint", served.write("stopping", source)) as terminal:
        assert "(Pdb)" in terminal.read()
        assert "None" in terminal.type("p __import__('time').sleep(1.5)")
        assert "Workflows that" in terminal.type("p open('stuck.py').readline()")
        assert "handle waits for a condition" in terminal.type("continue")
        assert terminal.process.wait(PATIENCE) == 0


@pytest.mark.long
async def test_pdb_stops_where_an_exported_run_diverges_or_fails(served, client):
    run = await waiting_ratio(client, "exported")
    (served.folder / "run.json").write_bytes((await run.export()).to_json())
    edited = served.write("edited", SOURCE.replace(SECOND_STEP, "second = await weigh(first)"))
    with replay_in_terminal(served, "run.json", edited, "--pdb") as terminal:
        printed = terminal.read()
        assert "history has double, the code asked for weigh" in printed
        assert "-> second = await weigh(first)" in printed
        assert "(3, 6)" in terminal.type("p number, first")

    returns_early = served.write("early", SOURCE.replace(SECOND_STEP, "return 0"))
    with replay_in_terminal(served, "run.json", returns_early, "--pdb") as terminal:
        assert "-> first = await double(number)" in terminal.read()

    failed = await client.start("Weighing", 57, id="failed")
    with pytest.raises(RunFailedError):
        await failed.result(PATIENCE)
    with replay_in_terminal(served, "failed", "stuck", "--pdb") as terminal:
        printed = terminal.read()
        assert "ZeroDivisionError" in printed
        assert "-> return await weigh(number)" in printed
