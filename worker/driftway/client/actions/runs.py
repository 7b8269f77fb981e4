"""Pause, resume, repair and reset a run."""

from driftway.client import reset
from driftway.client.actions.performing import Effect, Target
from driftway.model.errors import UsageError
from driftway.store.reads import run_rows
from driftway.store.writes import actions, runs


async def pause(target: Target) -> Effect:
    target.require_open()
    if target.run.paused:
        raise target.refusal("It is already paused.")
    await actions.pause(target.transaction, target.run.chain)
    return Effect("Paused the run.")


async def resume(target: Target) -> Effect:
    target.require_open()
    if not target.run.paused:
        raise target.refusal("It is not paused.")
    return Effect("Resumed the run.", await actions.resume(target.transaction, target.run.chain))


async def repair(target: Target) -> Effect:
    target.require_open()
    if target.run.paused:  # Not a refusal, which `Run.repair` reports as "not blocked".
        raise UsageError("The run is paused, so no worker would try it. Resume it first.")
    retried = await runs.retry(target.transaction, [target.run.chain])
    if not retried.runs:
        raise target.refusal("It is not blocked, and has no quarantined activity.")
    return Effect("Had the workers try the run again.", retried.notifications)


async def reset_to(turn: int, reason: str, target: Target) -> Effect:
    transaction, run = target.transaction, target.run
    await reset.require_latest(transaction, run)
    turns = await run_rows.history_by_reference(transaction, run)
    plan = await reset.plan(transaction, run, turns, turn, reason)
    return Effect(f"Reset the run to turn {turn}.", await reset.apply(transaction, run, plan))
