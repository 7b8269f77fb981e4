"""Running this checkout's code under another Python."""

import asyncio
import functools
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version as installed_version
from pathlib import Path

ROOT = Path(__file__).parents[2]
REQUIRED = ("3.11", "3.12", "3.13")
_CURRENT = "{}.{}".format(*sys.version_info)


def versions():
    """The required Pythons, and 3.14 if this machine has it."""
    return [*REQUIRED, *(["3.14"] if _installed("3.14") else [])]


def run_on(version, args, env=None):
    """Run `python *args` with Driftway and msgspec importable. Returns what it prints."""
    command = [sys.executable]
    if version != _CURRENT:
        command = [_uv(), "run", "--quiet", "--isolated", "--no-project"]
        command += ["--python", _interpreter(version)]
        command += ["--with", f"msgspec=={installed_version('msgspec')}", "python"]
    env = dict(env or {})
    path = [str(ROOT / folder) for folder in ("runtime", "routing", "worker")]
    env["PYTHONPATH"] = os.pathsep.join(filter(None, [*path, env.get("PYTHONPATH")]))
    done = _run(*command, *args, env=os.environ | env)
    assert done.returncode == 0, f"Python {version} failed:\n{done.stderr}"
    return done.stdout


def _run(*command, env=None):
    return subprocess.run(list(map(str, command)), env=env, capture_output=True, text=True)


def _uv():
    uv = os.environ.get("UV") or shutil.which("uv")
    assert uv, "These tests need uv: put it on PATH, or name it in $UV."
    return uv


@functools.cache
def _interpreter(version):
    if found := _installed(version):
        return found
    _run(_uv(), "python", "install", "--no-bin", version)
    return _installed(version) or _from_conda_forge(version)


def _installed(version):
    found = _run(_uv(), "python", "find", "--no-project", "--system", version)
    if found.returncode == 0:
        return found.stdout.strip()
    # pyenv's shims hide the versions that are not active.
    if shutil.which("pyenv"):
        root = Path(_run("pyenv", "root").stdout.strip())
        for python in sorted(root.glob(f"versions/{version}.*/bin/python")):
            return python
    return next(_cache().glob(f"{version}-*/ready"), None) and _fetched(version)


def _cache():
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "driftway" / "pythons"


def _fetched(version):
    return next(_cache().glob(f"{version}-*/ready")).with_name("bin") / "python"


def _from_conda_forge(version):
    import rattler

    async def fetch(prefix):
        records = await rattler.solve(
            ["conda-forge"],
            [f"python {version}.*"],
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, show_progress=False)

    # A folder of its own, marked when whole: tests run in parallel, and a prefix cannot be moved.
    _cache().mkdir(parents=True, exist_ok=True)
    prefix = Path(tempfile.mkdtemp(prefix=f"{version}-", dir=_cache()))
    with ThreadPoolExecutor(1) as thread:  # The caller may be an async test.
        thread.submit(asyncio.run, fetch(prefix)).result()
    (prefix / "ready").touch()
    return _fetched(version)
