"""docker-compose.yml's services as local processes, from the Dockerfile's own installation.

Only the servers' addresses, the ports and the two absolute folders are replaced.
"""

import asyncio
import itertools
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections import Counter
from string import Template

import httpx
import pytest

from tests.deploy.files import ROOT, dockerfile_stages, documents
from tests.monitoring.support import port_of, scrape, wait_for_status
from tests.space import until

pytestmark = pytest.mark.anyio

SERVICES = documents("docker-compose.yml")[0]["services"]
APP_STAGE, BUILD_STAGE, LAST_STAGE = dockerfile_stages()
[JOB] = documents("deploy/kubernetes/wave/check.yaml")
[CHECK] = JOB["spec"]["template"]["spec"]["containers"]
DOT_ENV = {"DW_CONSOLE_TOKEN": "a-token-for-this-test"}


def pairs(stage, keyword):
    words = [word for key, rest in stage if key == keyword for word in shlex.split(rest)]
    return dict(word.split("=", 1) for word in words)


def app_folder(arguments):
    source = dict(APP_STAGE)["COPY"].split()[0]
    return ROOT / Template(source).substitute(pairs(APP_STAGE, "ARG") | arguments)


def install(source, venv):
    source.mkdir()
    uv = os.environ.get("UV") or shutil.which("uv") or ROOT / ".tools/uv"
    python = os.path.realpath(sys.executable)
    env = os.environ | {"UV_PROJECT_ENVIRONMENT": str(venv), "UV_PYTHON": python}
    assert pairs(BUILD_STAGE, "ENV")["UV_PROJECT_ENVIRONMENT"] == "/opt/venv"
    for keyword, rest in BUILD_STAGE:
        words = shlex.split(rest.replace("/opt/venv", str(venv)))
        if keyword == "COPY" and words[-1] != "/app":
            context = app_folder({}) if words[0] == "--from=app" else ROOT
            for name in (word.lstrip("/") for word in words[:-1] if not word.startswith("--")):
                copy = shutil.copytree if (context / name).is_dir() else shutil.copy
                copy(context / name, source / words[-1])
        elif keyword == "RUN" and words[0] == "uv":
            subprocess.run([uv, *words[1:]], cwd=source, env=env, check=True)


class Compose:
    def __init__(self, space):
        self.space, self.venv = space, space.folder / "venv"
        install(space.folder / "src", self.venv)

    def container(self, name, *command):
        service = SERVICES[name]
        assert service["build"]["dockerfile"] == "deploy/Dockerfile"
        folder = self.space.folder / name
        shutil.copytree(app_folder(service["build"]["args"]), folder, dirs_exist_ok=True)
        arguments = pairs(LAST_STAGE, "ARG") | service["build"]["args"] | {"PATH": os.defpath}
        env = {k: Template(v).substitute(arguments) for k, v in pairs(LAST_STAGE, "ENV").items()}
        for variable, value in service["environment"].items():
            env[variable] = re.sub(r"\$\{(\w+):-(.*?)}", lambda m: DOT_ENV.get(m[1], m[2]), value)
        assert re.search(r"@postgres:5432/", env["DW_DATABASE_URL"])
        assert re.search(r"@redis:6379/", env["DW_REDIS_URL"])
        env |= {k: v for k, v in self.space.env().items() if k.startswith("DW_")}
        env["PATH"] = env["PATH"].replace("/opt/venv", str(self.venv))
        env["DW_HTTP"] = env["DW_HTTP"].replace("0.0.0.0:9464", "127.0.0.1:0")
        del env["PYTHONDONTWRITEBYTECODE"]  # Quicker than compiling all, as the image does.
        image = dict(LAST_STAGE)
        command = command or service.get("command") or json.loads(image["CMD"])
        local = [{"0.0.0.0": "127.0.0.1", "8420": "0"}.get(word, word) for word in command]
        return [*json.loads(image["ENTRYPOINT"]), *local], folder, env

    def up(self, name):
        return self.space.launch(*self.container(name))

    async def run(self, name, *command):
        command, folder, env = self.container(name, *command)
        return await asyncio.to_thread(
            subprocess.run, command, cwd=folder, env=env, capture_output=True, text=True
        )

    async def ok(self, name, *command):
        done = await self.run(name, *command)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    async def healthy(self, worker):
        """Wait until the worker passes the image's own health check."""
        await worker.ready()
        await wait_for_status(worker, "/readyz", 200)
        check = dict(LAST_STAGE)["HEALTHCHECK"].partition(" CMD ")[2]
        program, *args = json.loads(check.replace("9464", str(port_of(worker))))
        await asyncio.to_thread(subprocess.run, [self.venv / "bin" / program, *args], check=True)


@pytest.mark.timeout(300)
async def test_a_full_rollout_under_load_fails_no_run(space):
    compose = Compose(space)
    assert list(compose.venv.glob("lib/*/site-packages/driftway/cli/main.py"))
    await compose.ok("migrate")
    blue, labels, console = map(compose.up, ("blue", "labels", "console"))
    await asyncio.gather(compose.healthy(blue), compose.healthy(labels))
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
            await compose.healthy(green)
            await compose.ok("console", "rollout:promote", "green")
            assert (await compose.run("console", "rollout:retire", "blue")).returncode == 1
            await runs["held"].signal("release")
            await until(drained)
            await compose.ok("console", "rollout:retire", "blue")
            await blue.stop()
            before = len(runs)
            await until(lambda: len(runs) > before + 5)
            enough.set()

        results = await asyncio.gather(*(run.result(timeout=60) for run in runs.values()))
    assert results == [f"label-{order}" for order in runs]
    closed = Counter(await space.sql("SELECT marker, status FROM driftway.runs"))
    assert set(closed) == {("blue", "completed"), ("green", "completed")}
    on_green = closed["green", "completed"]
    await scrape(green, lambda found: found("version_decisions_total", version="1") == on_green)
    await asyncio.gather(*(service.stop() for service in (green, labels, console)))
