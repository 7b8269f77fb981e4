"""An app for tests that run `dw worker` as a real process."""

HTTP = ("--http", "127.0.0.1:0")

APP = """
    import asyncio, pathlib, subprocess, sys, time
    from driftway.workflow import *

    @activity(retry=Retry(max_attempts=2, initial_delay=0.01))
    async def fail() -> None:
        raise ValueError("no")

    @activity
    def hold() -> None:
        subprocess.run("sleep 0.1 &", shell=True)
        pathlib.Path("holding").touch()
        while not pathlib.Path("go").exists():
            time.sleep(0.01)

    @activity
    async def imported() -> list[str]:
        return list({"prometheus_client", "uvicorn", "starlette"} & set(sys.modules))

    class Fails(Workflow):
        async def handle(self) -> None:
            if patched("fail-v1"):
                await fail()

    class Holds(Workflow):
        async def handle(self) -> None:
            await hold()

    class Imports(Workflow):
        async def handle(self) -> list[str]:
            return await imported()

    class Buggy(Workflow):
        async def handle(self) -> None:
            raise KeyError("bug")
"""


def launch(space, *command, **variables):
    space.write("app", APP)
    return space.launch(command, space.folder, space.env() | variables)
