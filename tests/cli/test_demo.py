import asyncio
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from driftway.cli.demo.cluster import BUILD_A, Build, DemoError
from driftway.cli.demo.scenario import verify

ROOT = Path(__file__).parents[2]


def install_from_wheel(venv):
    """Driftway from its wheel alone. Its dependencies are borrowed from this environment."""

    def uv(*args):
        subprocess.run([ROOT / "scripts" / "uv", "--quiet", *args], check=True)

    uv("venv", "--python", sys.executable, venv)
    uv("build", "--wheel", "--python", sys.executable, "--out-dir", venv / "dist")
    [wheel] = venv.glob("dist/*.whl")
    uv("pip", "install", "--python", venv, "--no-deps", "--compile-bytecode", wheel)
    [packages] = venv.glob("lib/*/site-packages")
    # Python does not read the .pth files in a borrowed folder, so the checkout stays unseen.
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return venv / "bin" / "dw"


def test_the_demo_runs_from_a_wheel_and_ignores_the_folder_and_the_settings(tmp_path):
    dw, folder = install_from_wheel(tmp_path / "venv"), tmp_path / "project"
    folder.mkdir()
    for name in ("worker.py", "approval.py"):
        (folder / name).write_text("raise SystemExit('the wrong module')")
    settings = {
        "DW_DATABASE_URL": f"postgresql:///db?host={tmp_path}",
        "DW_REDIS_URL": f"unix://{tmp_path}/none",
        "DW_V2_CURRENT_COMPATIBILITY": "production",
    }
    env = os.environ | settings
    done = subprocess.run([dw, "demo"], cwd=folder, env=env, capture_output=True, text=True)

    assert done.returncode == 0, done.stderr
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert lines[lines.index("ID STATUS COMPATIBILITY validate-submission-v1") + 1 :][:5] == [
        "pub-1 completed build-a no marker",
        "pub-2 completed build-a no marker",
        "pub-3 cancelled build-a no marker",
        "pub-4 completed build-b 1",
        "pub-5 failed build-b 1",
    ]
    assert 'ActivityCompleted release_slot returned "released slot-pub-3"' in lines
    assert any(line.startswith("ERROR: blocks ahead in ApprovePublication") for line in lines)
    assert f"cp {tmp_path.resolve()}" in done.stdout
    assert sorted(path.name for path in folder.iterdir()) == ["approval.py", "worker.py"]


def test_the_demo_fails_when_a_run_is_not_as_it_expects(shop):
    async def finished():
        async with shop.client() as client:
            run = await client.start("Echo", 7)
            await run.result()
            return await run.describe()

    run, unmarked = asyncio.run(finished()), Build(None, BUILD_A.source)
    started, completed = ("WorkflowStarted", "Echo"), ("WorkflowCompleted", "7")
    verify(run, "completed", unmarked, [started, completed])
    for expected in [
        ("cancelled", unmarked, [started, completed]),
        ("completed", BUILD_A, [started, completed]),
        ("completed", unmarked, [started]),
        ("completed", unmarked, [started, ("WorkflowCompleted", "8")]),
    ]:
        with pytest.raises(DemoError, match="It should be"):
            verify(run, *expected)
