"""deploy/Dockerfile, built and run with buildah. Run it with scripts/check-image."""

import json
import os
import shutil
import signal
import subprocess
from contextlib import suppress

import psutil
import pytest

from driftway.devserver import LocalServers
from tests.deploy.compose import SERVICES, Compose, roll_blue_to_green
from tests.deploy.files import ROOT
from tests.e2e.deployments.setups import new_site
from tests.space import Space

pytestmark = [pytest.mark.anyio, pytest.mark.timeout(1800)]

INDEX_VARIABLES = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX")


class Buildah:
    """buildah with storage of its own, and with no need for an engine or for overlay mounts."""

    def __init__(self, folder):
        self.command = [
            *("buildah", "--storage-driver=vfs"),
            *(f"--root={folder}/storage", f"--runroot={folder}/state"),
        ]

    def __call__(self, *args):
        return subprocess.run([*self.command, *args], cwd=ROOT, capture_output=True, text=True)

    def ok(self, *args):
        done = self(*args)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def build(self, tag, *options):
        return self(
            *("build", "--isolation=chroot", "--format=docker", "--file=deploy/Dockerfile"),
            *("--build-arg=BASE=localhost/base", f"--tag={tag}", *options, "."),
        )


def add_base(buildah):
    """Make the image `base`, which reaches the package index in the way that this machine does."""
    container = buildah.ok("from", os.environ.get("BASE") or "scratch")
    env = {name: os.environ[name] for name in INDEX_VARIABLES if name in os.environ}
    if not os.environ.get("BASE"):
        buildah.ok("add", container, ".tools/debian.tar", "/")
        env |= {"PATH": "/usr/local/bin:/usr/bin:/bin", "PIP_BREAK_SYSTEM_PACKAGES": "1"}
    if certificates := os.environ.get("SSL_CERT_FILE"):
        buildah.ok("copy", container, os.path.realpath(certificates), "/etc/ssl/host.pem")
        env |= dict.fromkeys(["SSL_CERT_FILE", "PIP_CERT"], "/etc/ssl/host.pem")
    buildah.ok("config", *(f"--env={name}={value}" for name, value in env.items()), container)
    buildah.ok("commit", "--rm", container, "base")


@pytest.fixture(scope="module")
def buildah(tmp_path_factory):
    folder = tmp_path_factory.mktemp("buildah")
    try:
        buildah = Buildah(folder)
        add_base(buildah)
        yield buildah
    finally:
        shutil.rmtree(folder)  # Gigabytes, which pytest would keep.


class Containers(Compose):
    def __init__(self, space, buildah, certificate):
        super().__init__(space)
        self._buildah = buildah
        self._started = []
        self._containers = {}
        for wave in ("blue", "green"):
            arguments = SERVICES[wave]["build"]["args"].items()
            done = buildah.build(wave, *(f"--build-arg={k}={v}" for k, v in arguments))
            assert done.returncode == 0, done.stdout + done.stderr
            config = json.loads(buildah.ok("inspect", f"localhost/{wave}"))["OCIv1"]["config"]
            # Services share their image's container, because vfs copies every file for each one.
            container = buildah.ok("from", f"localhost/{wave}")
            buildah.ok("copy", "--chmod=644", container, certificate, certificate)
            self._containers[wave] = container, config

    def process(self, name, args, env, program=None):
        container, config = self._containers[SERVICES[name]["build"]["args"]["MARKER"]]
        options = [f"--env={variable}={value}" for variable, value in env.items()]
        start = [program] if program else config["Entrypoint"]
        run = [*self._buildah.command, "run", "--isolation=chroot", "--cap-drop=all", *options]
        return [*run, container, "--", *start, *(args or config["Cmd"])], self.space.folder, None

    def up(self, name):
        service = super().up(name)
        self._started.append(psutil.Process(service.process.pid))
        return service

    async def stop(self, service):
        """Signal `dw` itself, as an engine would: buildah turns SIGTERM into SIGKILL."""
        below = psutil.Process(service.process.pid).children(recursive=True)
        dw = next(process for process in below if "python" in process.exe())
        assert dw.uids().real == 10001
        dw.send_signal(signal.SIGTERM)
        assert await service.exited() == 0, service.log

    def kill(self):
        for started in self._started:
            with suppress(psutil.NoSuchProcess):
                for process in reversed(started.children(recursive=True)):
                    process.kill()


async def test_blue_rolls_to_green_on_the_two_images(buildah, tmp_path):
    with new_site() as site, LocalServers() as servers:
        urls = await site.secure(servers)  # A container cannot reach the Unix sockets.
        with Space(urls, tmp_path, tidy=False) as space:
            containers = Containers(space, buildah, site.folder / "server.crt")
            try:
                await roll_blue_to_green(containers)
            finally:
                containers.kill()


def build_app(buildah, folder, requirements):
    (folder / "requirements.txt").write_text(requirements)
    (folder / ".env").touch()
    return buildah.build("own", f"--build-context=app={folder}")


def test_an_app_gets_its_requirements_and_its_secrets_stay_out(buildah, tmp_path):
    done = build_app(buildah, tmp_path, "six\ndriftway[tracing]\n")
    assert done.returncode == 0, done.stdout + done.stderr
    code = "import os, six, opentelemetry, driftway.worker; print(os.listdir())"
    container = buildah.ok("from", "localhost/own")
    listed = buildah.ok("run", "--isolation=chroot", container, "--", "python", "-c", code)
    assert listed == "['requirements.txt']"


def test_the_build_fails_if_the_apps_requirements_conflict_with_driftways(buildah, tmp_path):
    done = build_app(buildah, tmp_path, "redis<5\n")
    assert done.returncode
    assert "No solution found" in done.stderr and "driftway" in done.stderr
