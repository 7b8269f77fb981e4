"""Signals, updates and queries, and what becomes of them when a run ends."""

import asyncio

import pytest

from driftway.model import events as ev
from driftway.model.errors import PayloadError
from driftway.workflow import (
    ApplicationError,
    Workflow,
    continue_as_new,
    query,
    signal,
    update,
    uuid4,
    wait_condition,
)
from tests.replay.driver import decoded, raw, signal_of, update_of
from tests.replay.support import block_of, line_at, work


class Cart(Workflow):
    def __init__(self):
        self.items, self.done = [], False

    @signal
    def note(self, item: int):
        self.items.append(item)

    @signal
    async def note_slowly(self, item: int):
        self.items.append(item)
        await work(item)

    @signal
    def close(self):
        self.done = True

    @update
    def add(self, item: int) -> int:
        if item == 13:
            raise ApplicationError("Unlucky")
        self.items.append(100 // item)
        return len(self.items)

    @add.validator
    def check_add(self, item: int):
        if item < 0:
            raise ValueError("Negative")

    @update
    async def price(self, item: int) -> int:
        return await work(item)

    @update
    async def hang(self):
        await wait_condition(lambda: False)

    @query
    def count(self, at_least: int) -> int:
        return sum(item >= at_least for item in self.items)

    @query
    def misuse(self, how: str):
        {"step": lambda: work("x"), "uuid": uuid4}[how]()

    async def handle(self):
        await wait_condition(lambda: self.done)
        return self.items


def test_messages_of_one_turn_take_effect_in_order_whatever_their_handlers(start):
    run = start(Cart)
    run.turn(signal_of("note_slowly", 1), signal_of("note", 2), update_of("add", 25))
    run.turn(signal_of("close"), signal_of("note", 5))
    assert run.closing is None, "a handler is still at work"
    assert run.finish().result == [1, 2, 4, 5]


@pytest.mark.parametrize(
    ("message", "reason"),
    [
        (signal_of("nope"), "no signal named 'nope'"),
        (signal_of("note", "text"), "'item' of Cart.note"),
        (signal_of("note"), "do not fit"),
        (update_of("add", 1, 2), "do not fit"),
    ],
)
def test_message_that_fits_no_handler_is_kept_and_holds_up_no_other(start, message, reason):
    run = start(Cart)
    run.turn(message, signal_of("note", 1), signal_of("close"))
    [rejected] = run.of(ev.MessageRejected)
    assert (rejected.name, decoded(rejected.args)) == (message.name, decoded(message.args))
    assert reason in rejected.reason
    assert len(run.replies) == (rejected.kind == "update")
    assert run.result == [1]


class Newer(Cart):
    @signal
    def push(self, item: int):
        self.items.append(item)


def test_signals_set_aside_reach_a_later_build_once_in_order_and_before_newer_ones(start):
    run = start(Cart)
    run.turn(signal_of("push", 1, id="a"), signal_of("stray", id="b"), signal_of("note", 2))
    run.turn(signal_of("push", 3, id="c"))
    run.deploy(Newer).signal("note", 4)
    run.deploy(Newer).signal("close")
    assert run.result == [2, 1, 3, 4]
    assert [rejected.id for rejected in run.of(ev.MessageRejected)] == ["a", "b", "c"]


def test_signal_that_schema_9_rejected_stays_rejected(start):
    run = start(Cart)
    run.signal("push", 1)
    run.rows = [(at, text.replace(',"set_aside":true', "")) for at, text in run.rows]
    run.deploy(Newer).signal("close")
    assert run.result == []


def test_signal_set_aside_crosses_continue_as_new(start):
    class Rolling(Cart):
        async def handle(self):
            await wait_condition(lambda: self.done)
            continue_as_new()

    run = start(Rolling)
    run.turn(signal_of("push", 1, id="a"))
    run.signal("close")
    run = start(Newer, carried=run.carried)
    run.signal("close")
    assert run.result == [1]


def test_recorded_signal_that_no_longer_fits_blocks(start):
    class Retyped(Cart):
        @signal
        def note(self, item: str): ...

    class Bare(Workflow):
        async def handle(self):
            await wait_condition(lambda: False)

    run = start(Cart)
    run.signal("note", 1)
    assert block_of(run.deploy(Retyped).load).error == "PayloadError"
    assert "put its handler back" in block_of(run.deploy(Bare).load).message


def test_update_gives_its_result_or_its_failure(start):
    run = start(Cart)
    assert run.update("add", 5) == [ev.UpdateCompleted("m", raw(1))]
    [failed] = run.update("add", 13)
    assert (type(failed), failed.failure.message) == (ev.UpdateFailed, "Unlucky")
    assert (run.closing, len(run.of(ev.UpdateReceived))) == (None, 2)


def test_validator_refuses_without_touching_history_and_is_not_asked_on_replay(start):
    class Stricter(Cart):
        def check_add(self, item):
            raise ValueError("Closed")

    run = start(Cart)
    run.update("add", 5)
    rows = list(run.rows)
    [refused] = run.update("add", -1)
    assert (type(refused), str(refused.failure)) == (ev.UpdateRefused, "ValueError: Negative")
    assert run.deploy(Stricter).update("add", 5)[0].failure.message == "Closed"
    assert (run.rows, run.query("count", 0)) == (rows, 1)


def test_bug_in_a_handler_blocks_at_its_line(start):
    block = block_of(start(Cart).update, "add", 0)
    assert line_at(block) == "self.items.append(100 // item)"


def test_async_update_answers_in_the_turn_that_finishes_it(start):
    run = start(Cart)
    assert run.update("price", 3, id="u") == []
    run.signal("close")
    run.complete("work", result=30)
    assert (run.replies, run.result) == ([ev.UpdateCompleted("u", raw(30))], [])


@pytest.mark.parametrize("before", [[signal_of("close")], []])
def test_update_that_cannot_finish_is_answered_when_the_run_closes(start, before):
    run = start(Cart)
    run.update("hang", id="u")
    run.turn(*before)
    run.cancel()
    assert [(type(reply), reply.id) for reply in run.replies] == [(ev.UpdateFailed, "u")]
    assert run.closing is not None


def test_cancel_ends_a_run_that_only_waits_for_a_handler(start):
    run = start(Cart)
    run.turn(update_of("price", 3), signal_of("close"))
    run.cancel()
    assert (run.result, type(run.replies[0])) == ([], ev.UpdateFailed)


@pytest.mark.parametrize("how", ["step", "uuid"])
def test_query_may_only_read_and_a_bad_one_harms_nothing(start, how):
    run = start(Cart)
    with pytest.raises(RuntimeError, match="cannot be used in a query handler"):
        run.query("misuse", how)
    with pytest.raises(PayloadError):
        run.query("count", "many")
    run.update("price", 3)
    assert run.step("work") == 1


class Counter(Workflow):
    def __init__(self):
        self.numbers = asyncio.Queue()

    @signal
    def number(self, value: int):
        self.numbers.put_nowait(value)

    @signal
    async def slow(self):
        await work("slow")

    async def handle(self, unread: list[int]):
        for _ in range(10):
            await work(unread.pop(0) if unread else await self.numbers.get())
        while not self.numbers.empty():
            unread.append(self.numbers.get_nowait())
        continue_as_new(unread)


def test_1000_signals_are_handled_once_and_in_order_across_continuations(start):
    unsent, handled, unread, carried = list(range(1000)), [], [], ()
    while len(handled) < 1000:
        run = start(Counter, unread, carried=carried)
        while run.closing is None:
            batch, unsent = unsent[: len(run.rows) % 3], unsent[len(run.rows) % 3 :]
            results = [ev.ActivityCompleted(step.step, raw(None)) for step in run.open]
            if not (batch or results):
                batch, unsent = unsent[:1], unsent[1:]
            run.turn(*results, *(signal_of("number", value) for value in batch))
        handled += [int(label.split()[1]) for label in run.called]
        [unread], carried = decoded(run.closing.args), run.carried
    assert handled == list(range(1000))


def test_messages_after_the_choice_to_continue_go_to_the_next_run(start):
    run = start(Counter, list(range(10)))
    run.signal("slow")
    for number in range(10):
        run.complete("work", number)
    late = (signal_of("number", 77), update_of("other"), ev.CancelRequested("stop"))
    for message in late:
        run.turn(message)
    assert (run.closing, run.replies) == (None, [])
    assert (run.finish().carried, type(run.closing)) == (late, ev.WorkflowContinuedAsNew)
    following = start(Counter, [], carried=run.carried[:1])
    assert following.called == ["work 77"]
    assert start(Counter, [], carried=run.carried[2:]).closing == ev.WorkflowCancelled("stop")
