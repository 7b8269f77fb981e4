"""Take a message out of a run's way, and later restore or discard it.

A worker sets aside a signal that no build accepts. That one stays in history, and is offered to
each new build. A signal that an operator sets aside must not be, since its handler exists and
raises. So it is kept in a table until an operator restores or discards it.
"""

from collections.abc import Sequence
from typing import TypeVar

from msgspec.structs import replace

from driftway.client.actions.performing import Effect, Target
from driftway.model import events as e
from driftway.model.failures import Failure
from driftway.model.histories import awaiting_a_build
from driftway.model.status import OPEN, decode_block
from driftway.store.reads import run_rows
from driftway.store.results import Notification
from driftway.store.writes import actions, runs

Received = e.SignalReceived | e.UpdateReceived
M = TypeVar("M", bound=Received)

_MESSAGES_NAMED = 5
_REFUSAL = Failure("UpdateSetAside", "An operator set the update aside, so it was not handled.")


async def set_aside(which: str | None, target: Target) -> Effect:
    target.require_open()
    transaction, chain = target.transaction, target.run.chain
    bodies = await run_rows.bodies(transaction, target.run)
    if bodies.block is None and not target.run.paused:
        raise target.refusal("It is neither blocked nor paused, so it reads its messages itself.")
    start = (
        None if bodies.start is None else await target.connection.read(e.decode_start, bodies.start)
    )
    inbox = await actions.unread_messages(transaction, chain)
    in_history = await _awaiting_a_build(target)
    culprit = (
        ""
        if bodies.block is None
        else transaction.envelope.read(decode_block, bodies.block).message_id
    )
    unread = [*in_history, *(start.carried if start else ()), *inbox.values()]
    messages = [message for message in unread if isinstance(message, Received)]
    blamed = [m for m in messages if m.id == culprit and which in (None, m.name)]
    message = blamed[0] if blamed else _choose(target, messages, which, "unread")

    if isinstance(message, e.SignalReceived) and message in in_history:
        await _withdraw_from_history(target, message)
    elif start is not None and message in start.carried:
        carried = tuple(other for other in start.carried if other is not message)
        await actions.set_start(transaction, chain, replace(start, carried=carried))
    else:
        number = next(n for n, other in inbox.items() if other is message)
        await actions.withdraw(transaction, chain, number)
    await actions.fence_out_turn(transaction, chain)
    notifications = await _unblock(target)
    if isinstance(message, e.UpdateReceived):
        notifications += await actions.reply(
            transaction, chain, e.UpdateRefused(message.id, _REFUSAL)
        )
        return Effect(f"Refused {_named(message)}.", notifications)
    await actions.keep_signal(transaction, chain, message)
    return Effect(f"Set aside {_named(message)}.", notifications)


async def restore(which: str | None, target: Target) -> Effect:
    target.require_open()
    transaction, chain = target.transaction, target.run.chain
    signal = _choose(target, await actions.kept_signals(transaction, chain), which, "set aside")
    await actions.forget_signal(transaction, chain, signal.id)
    return Effect(f"Restored {_named(signal)}.", await actions.deliver(transaction, chain, signal))


async def discard(which: str | None, target: Target) -> Effect:
    transaction, chain = target.transaction, target.run.chain
    kept = await actions.kept_signals(transaction, chain)
    signal = _choose(target, [*await _awaiting_a_build(target), *kept], which, "set aside")
    notifications: list[Notification] = []
    if signal in kept:
        await actions.forget_signal(transaction, chain, signal.id)
    else:
        await _withdraw_from_history(target, signal)
        notifications = await _unblock(target)
    return Effect(f"Discarded {_named(signal)}.", notifications)


async def _awaiting_a_build(target: Target) -> list[e.SignalReceived]:
    if target.run.status not in OPEN:
        return []
    return awaiting_a_build(await run_rows.history(target.transaction, target.run))


async def _withdraw_from_history(target: Target, signal: e.SignalReceived) -> None:
    reason = "An operator withdrew it."
    event = e.MessageRejected("signal", signal.id, signal.name, signal.args, reason, withdrawn=True)
    await actions.add_turn(target.transaction, target.run.chain, event)


async def _unblock(target: Target) -> list[Notification]:
    return (await runs.retry(target.transaction, [target.run.chain])).notifications


def _choose(target: Target, messages: Sequence[M], which: str | None, state: str) -> M:
    """Return the one message that has this id or handler. With no `which`, there must be one."""
    found = [m for m in messages if m.id == which]
    found = found or [m for m in messages if which in (None, m.name)]
    if len(found) == 1:
        return found[0]
    if not messages:
        raise target.refusal(f"It has no signal or update that is {state}.")
    listed = ", ".join(f"{m.id} ({m.name})" for m in (found or messages)[:_MESSAGES_NAMED])
    problem = f"{len(found):,} messages match" if found else f"No message matches {which!r}"
    raise target.refusal(f"{problem}. Give the id of one that is {state}, such as: {listed}.")


def _named(message: Received) -> str:
    kind = "signal" if isinstance(message, e.SignalReceived) else "update"
    return f"the {kind} {message.name} (id {message.id})"
