"""Other people's tools, given only the OpenAPI file."""

import asyncio
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.api.support import SERVICE_TOKEN, TOKEN

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]


def run(folder, *command, **variables):
    env = os.environ | {"NO_PROXY": "127.0.0.1"} | variables
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def path_with_node(folder):
    """Return a PATH that has Node, which is fetched from conda-forge if the machine has none."""
    if shutil.which("npm"):
        return os.environ["PATH"]
    from rattler import VirtualPackage, install, solve

    async def fetch():
        machine = VirtualPackage.detect()
        packages = await solve(["conda-forge"], ["nodejs>=20"], virtual_packages=machine)
        await install(packages, target_prefix=folder, show_progress=False)

    asyncio.run(fetch())
    return f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"


def test_a_generated_node_client_type_checks_and_drives_a_run(url, api, tmp_path):
    project = shutil.copytree(Path(__file__).with_name("node"), tmp_path / "project")
    (project / "openapi.json").write_bytes(api.get("/openapi.json").content)
    path = path_with_node(tmp_path / "node")
    for command in (
        "npm install --ignore-scripts --no-audit --no-fund",
        "npx openapi-typescript openapi.json --output driftway.d.ts",
        "npx tsc --strict --skipLibCheck --module nodenext --target es2022 main.ts",
    ):
        run(project, *command.split(), PATH=path)
    printed = run(project, "node", "main.js", PATH=path, API_URL=url, API_TOKEN=SERVICE_TOKEN)
    assert json.loads(printed) == {
        "started": "node/cart 1",
        "errors": ["urn:driftway:already-started", "urn:driftway:invalid-request"],
        "updated": 2,
        "result": {"ada": 4},
        "listed": ["node/cart 1"],
    }


def test_schemathesis_finds_no_server_error_and_no_answer_that_the_file_does_not_describe(
    url, tmp_path
):
    # Most generated runs have no worker, so each wait for one would take its whole timeout.
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"query.timeout" = 0.05\n')
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance,ignored_auth"
    run(
        tmp_path,
        Path(sys.executable).with_name("st"),
        *("run", f"{url}/api/v1/openapi.json", "--url", url, "--checks", checks),
        *("--header", f"Authorization: Bearer {TOKEN}", "--suppress-health-check", "all"),
        *("--phases", "coverage,fuzzing", "--max-examples", "10", "--seed", "1"),
        # A batch action may match every run that the earlier requests started.
        *("--request-timeout", "120"),
    )
