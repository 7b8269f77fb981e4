"""The code that the lock files were recorded with. Change nothing."""

from driftway.workflow import Workflow, activity, child, patched, side_effect, sleep, update
from tests.compat.workflows import Parcel, Remote


@activity
async def label(parcel: Parcel, *, copies: int = 1) -> None: ...


class Shipment(Workflow):
    @update
    def ping(self) -> bool:
        return True

    async def handle(self, express: bool = False) -> str:
        if patched("cool-off"):
            await sleep(60)
        side_effect(bool)
        return await child(Remote)
