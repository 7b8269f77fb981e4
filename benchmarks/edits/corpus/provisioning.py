"""A polling loop with a limit on its tries, and clean-up in `finally`."""

from dataclasses import dataclass

from benchmarks.edits.world import effect
from driftway.workflow import ApplicationError, Workflow, activity, sleep, uuid4

MAX_POLLS = 3


@dataclass
class Machine:
    image: str
    region: str = "eu"
    cores: int = 2


@dataclass
class Health:
    ready: bool = False
    ip: str | None = None


@activity
async def lock_quota(region: str, cores: int) -> None:
    await effect("lock", region, cores)


@activity
async def unlock_quota(region: str, cores: int) -> None:
    await effect("unlock", region, cores)


@activity
async def boot(machine: Machine, name: str) -> None:
    await effect("boot", machine.image, name)


@activity
async def poll(image: str, name: str, tries: int) -> Health:
    await effect("poll", name, tries)
    if image == "debian" and tries > 0:
        return Health(ready=True, ip="10.0.0.7")
    return Health()


@activity
async def register(name: str, ip: str | None) -> None:
    await effect("register", name, ip)


class Provision(Workflow):
    async def handle(self, machine: Machine) -> str:
        await lock_quota(machine.region, machine.cores)
        try:
            name = f"vm-{uuid4()}"
            await boot(machine, name)
            for tries in range(MAX_POLLS):
                health = await poll(machine.image, name, tries)
                if health.ready:
                    await register(name, health.ip)
                    return name
                await sleep(30000)
            raise ApplicationError("The machine did not start")
        finally:
            await unlock_quota(machine.region, machine.cores)
