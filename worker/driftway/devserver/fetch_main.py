"""Install one conda-forge package into a prefix: `fetch_main.py SPEC PREFIX DONE_FILE`.

It runs as a script in a process of its own. That keeps rattler's event loop and threads out of
the caller, and lets the keeper set the umask and end a download that nobody waits for.
"""

import asyncio
import fcntl
import os
import shutil
import sys
from pathlib import Path


async def _install(spec: str, prefix: Path, downloads: Path) -> None:
    from rattler import Gateway, VirtualPackage, install, solve

    records = await solve(
        ["conda-forge"],
        [spec],
        gateway=Gateway(cache_dir=downloads / "index"),
        virtual_packages=VirtualPackage.detect(),
    )
    await install(records, prefix, cache_dir=downloads / "packages", show_progress=False)


def fetch(spec: str, prefix: Path, done: Path) -> None:
    with prefix.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if done.exists():
            return
        # Conda writes the prefix into the binaries, so it cannot be built elsewhere and renamed.
        # Instead, `done` is written last, and a prefix without it is installed again.
        shutil.rmtree(prefix, ignore_errors=True)
        # Use a private download cache. Rattler links files from its cache, and the permissions of a
        # shared one may exclude the user who runs Postgres.
        downloads = prefix.with_suffix(".downloads")
        try:
            asyncio.run(_install(spec, prefix, downloads))
        finally:
            shutil.rmtree(downloads, ignore_errors=True)
        done.touch()


if __name__ == "__main__":
    status = 0
    try:
        fetch(sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3]))
    except Exception as error:
        print("error:", " ".join(str(error).split()) or repr(error), flush=True)
        status = 1
    # Rattler's threads may still call into Python, which is unsafe while it finalises.
    os._exit(status)
