"""A drip campaign with two patches. Some runs began before the first of them."""

from pydantic import BaseModel

from benchmarks.edits.world import effect
from driftway.workflow import Workflow, activity, patched, signal, sleep

LESSONS = ["projects", "sharing"]


class User(BaseModel):
    address: str
    locale: str = "en"
    referrer: str | None = None


@activity
async def create_workspace(address: str) -> str:
    await effect("workspace", address)
    return "space-1"


@activity
async def verify_address(address: str) -> None:
    await effect("verify", address)


@activity
async def send_mail(address: str, locale: str, text: str) -> None:
    await effect("mail", address, locale, text)


class Onboarding(Workflow):
    def __init__(self) -> None:
        self.subscribed = True

    @signal
    def unsubscribe(self, reason: str = "") -> None:
        self.subscribed = False

    async def handle(self, user: User) -> str:
        if patched("verify-address"):
            await verify_address(user.address)
        workspace = await create_workspace(user.address)
        await send_mail(user.address, user.locale, "Welcome to your workspace")
        for lesson in LESSONS:
            await sleep(259200)
            if not self.subscribed:
                return workspace
            await send_mail(user.address, user.locale, f"Today we look at {lesson}")
        if patched("survey", in_flight=True):
            await send_mail(user.address, user.locale, "Tell us how we did")
        return workspace
