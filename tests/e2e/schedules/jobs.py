from datetime import datetime

from driftway.workflow import Workflow, info, now, query, signal, sleep


class Job(Workflow):
    def __init__(self) -> None:
        self.notes: list[str] = []

    @signal
    def note(self, text: str) -> None:
        self.notes.append(text)

    @query
    def noted(self) -> list[str]:
        return self.notes

    async def handle(self, seconds: float = 0) -> datetime:
        began = now()
        if seconds:
            await sleep(seconds)
        return began


class Dated(Workflow):
    async def handle(self) -> datetime | None:
        return info().scheduled_for
