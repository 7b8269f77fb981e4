"""docker-compose.yml's services without Docker, and a rollout from blue to green on them."""

import asyncio
import itertools
import json
import re
import subprocess
from abc import ABC, abstractmethod
from collections import Counter

import httpx

from tests.deploy.files import dockerfile_stages, documents
from tests.monitoring.support import port_of, scrape, wait_for_status
from tests.space import until

SERVICES = documents("docker-compose.yml")[0]["services"]
[JOB] = documents("deploy/kubernetes/wave/check.yaml")
[CHECK] = JOB["spec"]["template"]["spec"]["containers"]
DOT_ENV = {"DW_CONSOLE_TOKEN": "a-token-for-this-test"}


class Compose(ABC):
    """Runs the services on loopback ports, against the servers of a test's namespace."""

    def __init__(self, space):
        self.space = space

    @abstractmethod
    def process(self, name, args, env, program=None):
        """The command, folder and environment that run a service's entry point, or `program`."""

    def container(self, name, *command):
        service = SERVICES[name]
        assert service["build"]["dockerfile"] == "deploy/Dockerfile"
        env = {
            variable: re.sub(r"\$\{(\w+):-(.*?)}", lambda m: DOT_ENV.get(m[1], m[2]), value)
            for variable, value in service["environment"].items()
        }
        assert re.search(r"@postgres:5432/", env["DW_DATABASE_URL"])
        assert re.search(r"@redis:6379/", env["DW_REDIS_URL"])
        env |= {k: v for k, v in self.space.env().items() if k.startswith("DW_")}
        command = command or service.get("command", ())
        local = [{"0.0.0.0": "127.0.0.1", "8420": "0"}.get(word, word) for word in command]
        return self.process(name, local, env | {"DW_HTTP": "127.0.0.1:0"})

    def up(self, name):
        return self.space.launch(*self.container(name))

    async def stop(self, service):
        await service.stop()

    async def run(self, name, *command):
        return await _finished(*self.container(name, *command))

    async def ok(self, name, *command):
        done = await self.run(name, *command)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    async def healthy(self, name, worker):
        """Wait until the worker passes the image's own health check."""
        await worker.ready()
        await wait_for_status(worker, "/readyz", 200)
        check = dict(dockerfile_stages()[-1])["HEALTHCHECK"].partition(" CMD ")[2]
        program, *args = json.loads(check.replace("9464", str(port_of(worker))))
        done = await _finished(*self.process(name, args, {}, program))
        assert done.returncode == 0, done.stderr


async def _finished(command, folder, env):
    return await asyncio.to_thread(
        subprocess.run, command, cwd=folder, env=env, capture_output=True, text=True
    )


async def roll_blue_to_green(compose):
    """Follow docs/deploy.md under load, and check that every run completes."""
    space = compose.space
    await compose.ok("migrate")
    blue, labels, console = map(compose.up, ("blue", "labels", "console"))
    await asyncio.gather(compose.healthy("blue", blue), compose.healthy("labels", labels))
    await compose.ok("console", "rollout:promote", "blue")
    url = await until(lambda: re.search(r"http://\S+", console.log))
    async with httpx.AsyncClient(trust_env=False, follow_redirects=True, timeout=30) as http:
        assert "token" in (await http.get(url[0])).text.lower()

    async with space.client() as client:
        runs = {}
        enough = asyncio.Event()

        async def load():
            for number in itertools.count():
                runs[f"o-{number}"] = await client.start("ShipOrder", f"o-{number}", 0.3)
                await asyncio.sleep(0.04)
                if enough.is_set():
                    return

        async def open_on_blue():
            open = "SELECT FROM driftway.runs WHERE marker = 'blue' AND closed_at IS NULL"
            return len(await space.sql(open))

        async def drained():
            return not await open_on_blue()

        runs["held"] = await client.start("ShipOrder", "held", 3600)
        async with asyncio.TaskGroup() as group:
            group.create_task(load())
            green = compose.up("green")
            assert "Passed: replayed" in await compose.ok("green", *CHECK["args"])
            await compose.healthy("green", green)
            await compose.ok("console", "rollout:promote", "green")
            assert (await compose.run("console", "rollout:retire", "blue")).returncode == 1
            await runs["held"].signal("release")
            await until(drained)
            await compose.ok("console", "rollout:retire", "blue")
            await compose.stop(blue)
            before = len(runs)
            await until(lambda: len(runs) > before + 5)
            enough.set()

        results = await asyncio.gather(*(run.result(timeout=60) for run in runs.values()))
    assert results == [f"label-{order}" for order in runs]
    closed = Counter(await space.sql("SELECT marker, status FROM driftway.runs"))
    assert set(closed) == {("blue", "completed"), ("green", "completed")}
    on_green = closed["green", "completed"]
    await scrape(green, lambda found: found("version_decisions_total", version="1") == on_green)
    await asyncio.gather(*map(compose.stop, (green, labels, console)))
