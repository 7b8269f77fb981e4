"""Random workflows under random inputs. As a script, it prints a digest of each history."""

import asyncio
import hashlib
import json
import re
import sys
from asyncio import wait_for
from random import Random

from driftway.model import events as ev
from driftway.workflow import (
    ActivityError,
    ApplicationError,
    ChildError,
    Saga,
    Workflow,
    child,
    now,
    query,
    random,
    signal,
    update,
    uuid4,
    wait_condition,
)
from tests.replay.driver import Run, raw, signal_of, update_of
from tests.replay.support import undo, work

LEAVES = [*["work"] * 5, "sleep", "sleep", "signal", "event", "take", "give", "yield", "chance"]
LEAVES += ["child", "notified", "notify", "fail"]
AROUND_ONE = ["wait_for", "timeout", "shield", "lock", "semaphore", "saga", "catch", "catch"]
AROUND_ONE += ["finally", "spawn", "survive"]
AROUND_MANY = ["each", "each", "gather", "gather_all", "group", "race", "wait", "as_completed"]
FAILURES = (ActivityError, ApplicationError, ChildError, TimeoutError)


def program(random, depth, name="p"):
    """A tree of `[kind, name, seconds, *subtrees]`."""
    kinds = LEAVES if depth == 0 else random.choice([LEAVES, AROUND_ONE, *[AROUND_MANY] * 2])
    if name == "p":
        kinds = AROUND_MANY
    kind = random.choice(kinds)
    width = 0 if kinds is LEAVES else 1 if kinds is AROUND_ONE else random.randint(2, 4)
    inner = [program(random, depth - 1, f"{name}{index}") for index in range(width)]
    return [kind, name, random.choice([0, 1, 1, 2, 5, 5]), *inner]


class Generated(Workflow):
    """Runs a program, and keeps the order in which its parts begin and end."""

    def __init__(self):
        self.trace, self.signals = [], 0
        self.event, self.queue, self.condition = (
            asyncio.Event(),
            asyncio.Queue(2),
            asyncio.Condition(),
        )
        self.locks = {"lock": asyncio.Lock(), "semaphore": asyncio.Semaphore(2)}

    @signal
    def poke(self):
        self.signals += 1
        self.event.set()

    @update
    async def extra(self, node):
        await self.run(node)
        return len(self.trace)

    @extra.validator
    def check_extra(self, node):
        if len(self.trace) % 3 == 0:
            raise ValueError("Not now")

    @query
    def seen(self):
        return self.trace

    async def handle(self, node):
        await self.run(node)

    async def run(self, node):
        kind, name, seconds, *inner = node
        self.trace.append(f"{name} {kind}")
        try:
            if not inner:
                await self.leaf(kind, name, seconds)
            elif len(inner) == 1:
                await self.around_one(kind, name, seconds, inner[0])
            else:
                await self.around_many(kind, seconds, inner)
        except BaseException as error:
            self.trace.append(f"{name} raised {type(error).__name__}")
            raise
        self.trace.append(f"{name} ended")
        return name

    async def leaf(self, kind, name, seconds):
        match kind:
            case "work":
                assert await work(name) == [name], "a step got the result of another"
            case "child":
                await child("Other", name)
            case "sleep":
                await asyncio.sleep(seconds)
            case "yield":
                await asyncio.sleep(0)
            case "signal":
                await wait_condition(lambda: self.signals > seconds)
            case "event":
                await self.event.wait()
                self.event.clear()
            case "give":
                await wait_for(self.queue.put(name), 9)
            case "take":
                self.trace.append(await wait_for(self.queue.get(), 9))
            case "notified":
                async with self.condition:
                    await wait_for(self.condition.wait(), 9)
            case "notify":
                async with self.condition:
                    self.condition.notify()
            case "chance":
                self.trace.append(f"{uuid4()} {random().randint(0, 99)} {now()}")
            case "fail":
                raise ApplicationError(name)

    async def around_one(self, kind, name, seconds, node):
        match kind:
            case "wait_for":
                await wait_for(self.run(node), seconds)
            case "timeout":
                async with asyncio.timeout(seconds):
                    await self.run(node)
            case "shield":
                await asyncio.shield(self.run(node))
            case "lock" | "semaphore":
                async with asyncio.timeout(20), self.locks[kind]:
                    await self.run(node)
            case "saga":
                async with Saga() as saga:
                    for index in range(2):
                        saga.undo(undo, f"{name}.{index}")
                    await self.run(node)
            case "catch":
                try:
                    await self.run(node)
                except* FAILURES:
                    self.trace.append("caught")
            case "survive":
                try:
                    await self.run(node)
                except asyncio.CancelledError:
                    await work(name)
                    raise
            case "finally":
                try:
                    await self.run(node)
                finally:
                    await undo(name)
            case "spawn":
                self.background = asyncio.create_task(self.run(node))

    async def around_many(self, kind, seconds, nodes):
        match kind:
            case "each":
                for node in nodes:
                    await self.run(node)
            case "gather" | "gather_all":
                await asyncio.gather(*map(self.run, nodes), return_exceptions=kind != "gather")
            case "group":
                async with asyncio.TaskGroup() as group:
                    for node in nodes[1:]:
                        group.create_task(self.run(node))
                    await self.run(nodes[0])
            case "race" | "wait":
                tasks = [asyncio.create_task(self.run(node)) for node in nodes]
                when = asyncio.FIRST_COMPLETED if kind == "race" else asyncio.FIRST_EXCEPTION
                done, pending = await asyncio.wait(tasks, timeout=seconds + 3, return_when=when)
                self.trace += [task.get_name() for task in (*done, *set(pending))]
                for task in pending:
                    task.cancel()
                await asyncio.gather(*done, return_exceptions=True)
            case "as_completed":
                for next_one in asyncio.as_completed(map(self.run, nodes), timeout=seconds + 6):
                    self.trace.append(await next_one)


def _outcome(random, run, command):
    stopping = {e.step for e in run.of(ev.ActivityCancelRequested | ev.ChildCancelRequested)}
    stopped = command.step in stopping and random.random() < 0.6
    failed = random.random() < 0.08
    if isinstance(command, ev.ChildStarted):
        done = ev.WorkflowCancelled() if stopped or failed else ev.WorkflowCompleted(raw(None))
        return ev.ChildClosed(command.step, done)
    if stopped:
        return ev.ActivityCancelled(command.step)
    if failed:
        return ev.ActivityFailed(command.step, run.failure_of(command.name).failure)
    return ev.ActivityCompleted(command.step, command.args)


def play(seed, cache):
    """The run, and what could be seen of it after each turn."""
    random = Random(seed)
    run = Run(Generated, cache=cache, run_id=f"run-{seed}").start(program(random, 4))
    seen = []
    while run.closing is None and len(seen) < 60:
        inputs = [_outcome(random, run, step) for step in run.open if random.random() < 0.4]
        if random.random() < 0.4:
            inputs.append(signal_of(random.choice(["poke"] * 5 + ["unknown"])))
        if random.random() < 0.1:
            inputs.append(update_of("extra", program(random, 1, "u"), id=f"u{len(seen)}"))
        if random.random() < (0.05 if len(seen) < 30 else 0.5):
            inputs.append(ev.CancelRequested())
        random.shuffle(inputs)
        run.now += random.choice([0, 0.25, 0.25, 1, 3])
        run.turn(*inputs)
        seen.append([run.wake_at, _plain(ev.to_text(run.replies)), run.query("seen")])
    run.evict()
    return run, seen


def _plain(text):
    """JSON without tracebacks, line numbers and labels, which say nothing of the order of work."""
    text = re.sub(r"The wait at \S+ ran out of time", "", text)
    text = re.sub(r',"(origin|draws|given|purpose)":"[^"]*"|,"undo":true', "", text)
    return json.loads(text, object_hook=lambda item: {**item, "traceback": None})


def story(run, seen):
    history = [[at, _plain(text)] for at, text in run.rows]
    history[0][1][0].pop("workflow_definition_fingerprint")
    return [history, seen]


def digest(run, seen):
    return hashlib.sha256(json.dumps(story(run, seen), sort_keys=True).encode()).hexdigest()[:16]


if __name__ == "__main__":
    for seed in range(int(sys.argv[1])):
        print(digest(*play(seed, cache=True)))
