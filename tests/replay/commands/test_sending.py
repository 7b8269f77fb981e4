"""Signals and cancels to other runs are steps, which replay and release checks compare."""

import textwrap

import pytest

from driftway.model import events as ev
from driftway.release import check_lock, lock
from driftway.replay import Blocked
from tests.replay.driver import Run
from tests.replay.support import load_module

APP = """
from driftway.workflow import *

class Flow(Workflow):
    async def handle(self) -> None:
{body}
        await wait_condition(lambda: False)
"""
TO_A, TO_B = 'signal_run("a", "put", 1)', 'signal_run("b", "put", 1)'


@pytest.fixture
def build(tmp_path):
    def build(*lines):
        body = textwrap.indent("\n".join(lines), " " * 8)
        return load_module(tmp_path, APP.format(body=body)).Flow

    return build


def replayed(old, new):
    run = Run(old).start()
    again = Run(new)
    again.rows = run.rows
    return again.load()


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ([TO_A, TO_B], [TO_B, TO_A], "history has put to 'a', the code asked for put to 'b'"),
        ([TO_A], ['cancel_run("a")'], "the code asked for the cancel of another run"),
        ([TO_A], ['signal_run("a", "take", 1)'], "the code asked for the signal take"),
        ([TO_A], ["pass"], "history has the signal put to another run"),
        (['cancel_run("a")'], ['cancel_run("b")', 'cancel_run("a")'], "cancel to 'b'"),
    ],
)
def test_an_unguarded_change_to_the_messages_blocks_the_run(build, old, new, cause):
    with pytest.raises(Blocked, match=cause):
        replayed(build(*old), build(*new))


def test_a_message_that_is_edited_in_place_keeps_its_recorded_form(build):
    execution = replayed(build(TO_A), build('signal_run("a", "put", 2)'))
    assert [bytes(step.command.args) for step in execution.open_calls] == [b"[1]"]
    execution.discard()


def test_cancelling_the_future_does_not_take_the_message_back(build):
    run = Run(build(f"{TO_A}.cancel()")).start()
    assert [type(event) for event in run.turn(ev.SendCompleted(1))] == [ev.SendCompleted]
    assert len(run.of(ev.SignalSent)) == 1


def test_a_target_that_is_not_a_run_is_named(build):
    with pytest.raises(Blocked, match="cannot be sent to a int"):
        Run(build("cancel_run(7)")).start()


def test_a_lock_covers_the_code_that_handles_a_failed_send(build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = "try:", f"    await {TO_A}", "except SendError:"
    old = build(*lines, "    await sleep(60)")
    lock(old)
    assert check_lock(old).ok
    assert not check_lock(build(*lines, '    await cancel_run("b")')).ok
