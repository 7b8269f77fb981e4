"""A money transfer with a generated reference, an `auto()` enum and a cancellation window."""

import asyncio
import enum

from benchmarks.edits.world import effect
from driftway.workflow import ActivityError, ApplicationError, Workflow, activity, sleep, uuid4

FEE_CENTS = 30


class Speed(enum.Enum):
    STANDARD = enum.auto()
    INSTANT = enum.auto()


@activity
async def debit(account: str, cents: int, reference: str) -> None:
    await effect("debit", account, cents, reference)


@activity
async def credit(account: str, cents: int, reference: str) -> None:
    await effect("credit", account, cents, reference)
    if account == "closed":
        raise ApplicationError("The account is closed", retryable=False)


@activity
async def reverse(account: str, cents: int, reference: str) -> None:
    await effect("reverse", account, cents, reference)


@activity
async def alert(account: str, text: str) -> None:
    await effect("alert", account, text)


class Transfer(Workflow):
    async def handle(
        self, payer: str, payee: str, cents: int, speed: Speed, receipt: bool = True
    ) -> str:
        reference = str(uuid4())
        await debit(payer, cents + FEE_CENTS, reference)
        try:
            if speed is Speed.STANDARD:
                await sleep(86400)
            await credit(payee, cents, reference)
        except ActivityError:
            await reverse(payer, cents + FEE_CENTS, reference)
            await alert(payer, "Your transfer was returned")
            return "returned"
        except asyncio.CancelledError:
            await reverse(payer, cents + FEE_CENTS, reference)
            raise
        if receipt:
            await alert(payer, "Your transfer has arrived")
        return reference
