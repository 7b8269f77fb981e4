"""Writes the source of a random workflow, and of the messages that it is sent."""

from random import Random
from textwrap import dedent, indent

from tests.replay.programs.world import LONG, TICK, TICKS

# In a template, `@` is a name that belongs to this use of it, and `$T` is a random timer length.
# `$BLOCK` is more statements. `$BRANCH` is the same after a timer, for code that runs beside other
# code: no two branches then act in the same instant.
STATEMENTS = {
    "activities": [
        'self.note("@", await work(self.label("@")))',
        'self.note("@", await work(self.label("@"), len(self.approved), unit="m"))',
        'self.note("@", await asyncio.gather(*[work(self.label(f"@.{n}"), n) for n in range(3)]))',
    ],
    "timers": [
        'await asyncio.sleep($T)\nself.note("@", "woke")',
        """
        try:
            async with asyncio.timeout($T):
                $BLOCK
        except TimeoutError:
            self.note("@", "timed out")
        """,
        """
        async def @():
            $BRANCH
        await asyncio.wait_for(@(), $T * 3)
        """,
    ],
    "failures": [
        'await broken(self.label("@"))',
        """
        try:
            $BLOCK
            raise ApplicationError("@")
        except* FAILURES:
            self.note("@", "caught")
        """,
        """
        try:
            $BLOCK
        finally:
            self.note("@", await work(self.label("@")))
        """,
    ],
    "concurrency": [
        """
        async def @a():
            $BRANCH
        async def @b():
            $BRANCH
        self.note("@", await asyncio.gather(@a(), @b(), work(self.label("@"))))
        """,
        """
        async def @():
            $BRANCH
        async with asyncio.TaskGroup() as @group:
            @group.create_task(@())
            $BRANCH
        """,
        """
        async def @():
            $BRANCH
        @tasks = [asyncio.create_task(@()), asyncio.ensure_future(work(self.label("@")))]
        @done, @left = await asyncio.wait(@tasks, return_when=asyncio.FIRST_COMPLETED)
        self.note("@", [task in @done for task in @tasks])
        for @task in @tasks:
            @task.cancel()
        await asyncio.gather(*@tasks, return_exceptions=True)
        """,
        """
        async def @():
            $BRANCH
        await asyncio.shield(@())
        """,
        """
        for @ in asyncio.as_completed([work(self.label(f"@.{n}")) for n in range(3)]):
            self.note("@", await @)
        """,
    ],
    "sagas": [
        """
        async with Saga() as @:
            @.undo(work, self.label("@.first"))
            $BLOCK
            @.undo(work, self.label("@.second"), 2)
            await (broken if self.order.name == "ann" else work)(self.label("@"))
        """
    ],
    "sets": [
        'self.note("@", {item: await price(self.label("@"), item) for item in self.order.items})',
        """
        @ = {}
        for @item in await basket(self.label("@")):
            @[@item] = await price(self.label("@"), @item)
        self.note("@", @)
        """,
        """
        @ = self.order.shelves["top"]
        self.note("@", {item: await price(self.label("@"), item) for row in @ for item in row})
        """,
        """
        @ = await bundles(self.label("@"))
        self.note("@", {item: await price(self.label("@"), item) for one in @ for item in one})
        """,
    ],
    "datetimes": [
        """
        @ = await postpone(self.label("@"), self.order.due, 1)
        self.note("@", [self.order.due, @, @ + timedelta(days=200)])
        """,
        """
        @ = self.order.due.astimezone(ZoneInfo("Europe/Lisbon"))
        self.note("@", await postpone(self.label("@"), @, 170))
        """,
    ],
    "models": [
        'self.note("@", await edit(self.label("@"), self.order.patch))',
        'self.note("@", await edit(self.label("@"), Patch()))',
    ],
    "bytes": [
        'self.note("@", await reverse(self.label("@"), self.order.blob))',
        """self.note("@", (await edit(self.label("@"), Patch(photo=b"\\xfe\\x00a="))).photo)""",
    ],
    "async_generators": [
        """
        async def @():
            try:
                for page in range(3):
                    yield await work(self.label(f"@.{page}"))
            finally:
                self.note("@.closed", [ROLE.get(), await work(self.label("@.close"))])
        async for @page in @():
            self.note("@", @page)
            $BLOCK
            break
        await asyncio.sleep($T)
        """,
        """
        @lock = asyncio.Lock()
        async def @inner():
            async with @lock:
                try:
                    yield await work(self.label("@"))
                finally:
                    await asyncio.sleep($T)
        async def @outer():
            try:
                async for page in @inner():
                    yield page
            finally:
                await work(self.label("@.close"))
        async for _ in @outer():
            break
        async with @lock:
            self.note("@", "the lock is free")
        """,
        """
        async def @():
            try:
                yield 1
            finally:
                self.note("@", await work(self.label("@")))
        @held = @()
        try:
            await anext(@held)
            $BLOCK
        finally:
            del @held
        await asyncio.sleep($T)
        """,
    ],
    "generators": [
        """
        def @():
            try:
                yield from range(3)
            finally:
                work(self.label("@"))
        self.kept.append(@())
        self.note("@", next(self.kept[-1]))
        """,
        """
        def @():
            try:
                yield from range(3)
            finally:
                self.note("@", "closed")
        for @row in @():
            self.note("@", await work(self.label("@"), @row))
            break
        """,
    ],
    "context": [
        """
        @ = ROLE.set("$ROLE")
        try:
            await wait_condition(lambda: ROLE.get() in self.approved)
            $BRANCH
        finally:
            try:
                ROLE.reset(@)
            except ValueError:
                print("@ was unwound in another context")
        self.note("@", ROLE.get())
        """,
        """
        async def @():
            ROLE.set("@")
            try:
                $BRANCH
            finally:
                if ROLE.get() != "@":
                    print("@ was unwound in another context")
        await asyncio.create_task(@())
        self.note("@", ROLE.get())
        """,
    ],
    "all_tasks": [
        """
        async def @():
            await asyncio.sleep($T)
            self.note("@", asyncio.current_task() in asyncio.all_tasks())
        @task = asyncio.create_task(@(), name="@")
        @found = [task for task in asyncio.all_tasks() if task.get_name() == "@"]
        self.note("@.found", @found == [@task])
        await asyncio.gather(*@found)
        """
    ],
    "unawaited_errors": [
        """
        async def @():
            await asyncio.sleep($T)
            raise ApplicationError("@")
        asyncio.create_task(@())
        """,
        'self.kept.append(broken(self.label("@")))',
        """
        async def @():
            raise KeyError("@")
        @task = asyncio.create_task(@())
        try:
            await asyncio.sleep($T)
            $BLOCK
        finally:
            self.note("@", repr(@task.exception()))
        """,
    ],
    "collections": ["gc.collect()", "@ = [{'n': [n]} for n in range(1000)]\ndel @"],
}

# Members of the class, and the messages for them as (earliest second, kind, name, arguments).
HANDLERS = {
    "late_handlers": (
        """
        @signal
        async def ship(self) -> None:
            await wait_condition(lambda: self.paid)
            await self.guarded(self.after_payment)
            await work(self.label("shipped"))

        async def after_payment(self):
            $BRANCH
        """,
        [(0, "signal", "ship", []), (2 * LONG, "signal", "pay", [])],
    ),
    "updates": (
        """
        @update
        async def quote(self) -> list[str]:
            await self.guarded(self.before_quote)
            return sorted(self.notes)

        async def before_quote(self):
            $BRANCH
        """,
        [(0, "update", "quote", [])],
    ),
    "mutating_validators": (
        """
        @update
        def take(self, item: str) -> int:
            self.stock[item] -= 1
            return self.stock[item]

        @take.validator
        def in_stock(self, item: str) -> None:
            if self.stock[item] < 1:
                raise ValueError("None left")
        """,
        [(0, "update", "take", [item]) for item in ("rope", "ghost", "rope", "rope")],
    ),
    "mutating_queries": (
        """
        @query
        def left(self, item: str) -> int:
            return self.stock[item]
        """,
        [(0, "query", "left", [item]) for item in ("rope", "phantom")],
    ),
}
FEATURES = (*STATEMENTS, *HANDLERS)
ROLES = ("legal", "finance")

_MODULE = """\
import asyncio
import gc
from datetime import timedelta
from zoneinfo import ZoneInfo

from driftway.workflow import ApplicationError, Saga, query, signal, update, wait_condition
from tests.replay.programs.library import (
    FAILURES, ROLE, Order, Patch, Program, basket, broken, bundles, edit, order_for, postpone,
    price, reverse, work,
)

FEATURES = {features}
MESSAGES = {messages}


class Generated(Program):
    async def handle(self, order: Order) -> dict:
        self.begin(order)
        await self.guarded(self.main)
        self.note("stock", dict(self.stock))
        return self.report()

    async def guarded(self, part):
        try:
            await part()
        except* FAILURES:
            self.note(part.__name__, "failed")
        await asyncio.sleep({long})

{members}
"""


class Writer:
    def __init__(self, random, features):
        self.random, self.names = random, 0
        self.kinds = [feature for feature in features if feature in STATEMENTS] or ["activities"]
        self.used = set()

    def seconds(self):
        return self.random.randint(1, TICKS) * TICK

    def block(self, depth, count):
        lines = []
        for _ in range(count):
            kind = self.random.choice(self.kinds)
            templates = [t for t in STATEMENTS[kind] if depth or "$B" not in t]
            if templates:
                self.used.add(kind)
            lines.append(
                self.fill(self.random.choice(templates or STATEMENTS["activities"]), depth)
            )
        return "\n".join(lines)

    def fill(self, template, depth):
        self.names += 1
        name, lines = f"n{self.names}", []
        for line in dedent(template).strip().splitlines():
            word = line.strip()
            if word in ("$BLOCK", "$BRANCH"):
                pause = f"await asyncio.sleep({self.seconds()})\n" if word == "$BRANCH" else ""
                block = self.block(depth - 1, self.random.randint(1, 2))
                lines.append(indent(pause + block, line.removesuffix(word)))
            elif word.removeprefix("@") in ("signal", "update", "query", "take.validator"):
                lines.append(line)
            else:
                line = line.replace("@", name).replace("$T", str(self.seconds()))
                lines.append(line.replace("$ROLE", self.random.choice(ROLES)))
        return "\n".join(lines)


def source(seed, features=FEATURES):
    """Each program draws on a few features, so that they meet each other often."""
    random = Random(seed)
    chosen = random.sample(features, min(len(features), random.randint(3, 8)))
    writer = Writer(random, chosen)
    members = ["async def main(self):\n" + indent(writer.block(2, 3), "    ")]
    messages = [(0, "signal", "approve", [role]) for role in ROLES]
    for feature in chosen:
        if feature in HANDLERS:
            members.append(writer.fill(HANDLERS[feature][0], 1))
            messages += HANDLERS[feature][1]
            writer.used.add(feature)
    return _MODULE.format(
        features=sorted(writer.used),
        messages=sorted((after + 3 * writer.seconds(), *rest) for after, *rest in messages),
        long=LONG,
        members=indent("\n\n".join(members), "    "),
    )
