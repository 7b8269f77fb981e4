"""One workflow, as a series of releases."""

import asyncio

from driftway.workflow import (
    Saga,
    Workflow,
    activity,
    deprecate_patch,
    patched,
    signal,
    wait_condition,
)


@activity
async def validate_submission(title): ...


@activity
async def reserve_slot(title): ...


@activity
async def release_slot(title): ...


@activity
async def publish(title): ...


class Approval(Workflow):
    decided = False

    @signal
    def decide(self):
        self.decided = True

    async def approve(self, title):
        async with Saga() as saga:
            saga.undo(release_slot, title)
            await reserve_slot(title)
            async with asyncio.timeout(7 * 86400):
                await wait_condition(lambda: self.decided)
            await publish(title)


class A(Approval, name="approvePublication"):
    async def handle(self, title):
        await self.approve(title)


class B(Approval, name="approvePublication"):
    async def handle(self, title):
        if patched("validate-submission-v1"):
            await validate_submission(title)
        await self.approve(title)


class Deprecated(Approval, name="approvePublication"):
    async def handle(self, title):
        deprecate_patch("validate-submission-v1")
        await validate_submission(title)
        await self.approve(title)


class Unguarded(Approval, name="approvePublication"):
    async def handle(self, title):
        await validate_submission(title)
        await self.approve(title)
