"""docker-compose.yml's services as local processes, from the Dockerfile's own installation.

Only the servers' addresses, the ports and the two absolute folders are replaced.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from string import Template

import pytest

from tests.deploy.compose import SERVICES, Compose, roll_blue_to_green
from tests.deploy.files import ROOT, dockerfile_stages

pytestmark = pytest.mark.anyio

APP_STAGE, BUILD_STAGE, LAST_STAGE = dockerfile_stages()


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


class LocalProcesses(Compose):
    def __init__(self, space):
        super().__init__(space)
        self.venv = space.folder / "venv"
        install(space.folder / "src", self.venv)

    def process(self, name, args, env, program=None):
        built_with = SERVICES[name]["build"]["args"]
        folder = self.space.folder / name
        shutil.copytree(app_folder(built_with), folder, dirs_exist_ok=True)
        arguments = pairs(LAST_STAGE, "ARG") | built_with | {"PATH": os.defpath}
        own = {k: Template(v).substitute(arguments) for k, v in pairs(LAST_STAGE, "ENV").items()}
        assert own["DW_HTTP"] == "0.0.0.0:9464"
        own["PATH"] = own["PATH"].replace("/opt/venv", str(self.venv))
        del own["PYTHONDONTWRITEBYTECODE"]  # Quicker than compiling all, as the image does.
        image = dict(LAST_STAGE)
        start = [program] if program else json.loads(image["ENTRYPOINT"])
        return [*start, *(args or json.loads(image["CMD"]))], folder, own | env


@pytest.mark.long
@pytest.mark.timeout(300)
async def test_a_full_rollout_under_load_fails_no_run(space):
    compose = LocalProcesses(space)
    assert list(compose.venv.glob("lib/*/site-packages/driftway/cli/main.py"))
    await roll_blue_to_green(compose)
