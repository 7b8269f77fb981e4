"""Finding a Chromium, or fetching one without root and without changing the system."""

import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from driftway.devserver.account import Account
from driftway.devserver.paths import cache_folder

NAMES = ("chromium-headless-shell", "chromium", "chromium-browser", "google-chrome")
_PACKAGES = ("chromium-headless-shell", "chromium-common", "fonts-dejavu-core")
_FONTS = "<fontconfig><dir>{}/usr/share/fonts</dir><dir>/usr/share/fonts</dir></fontconfig>"


def _run(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, (
        f"Install Chromium; fetching it failed:\n{done.stdout}{done.stderr}"
    )


def _is_debian():
    release = Path("/etc/os-release")
    return release.exists() and "ID=debian" in release.read_text().splitlines()


def unpack_debian(root):
    """Debian's packages, and those that they need and this machine lacks, in a folder."""
    with tempfile.TemporaryDirectory() as scratch:
        for folder in ("lists/partial", "archives/partial"):
            Path(scratch, folder).mkdir(parents=True)
        options = (
            f"Dir::State::Lists={scratch}/lists",
            f"Dir::Cache={scratch}",
            "Debug::NoLocking=1",
        )
        apt = ["apt-get", "-qq", *(f"-o{option}" for option in options)]
        _run(*apt, "update")
        _run(
            *apt, "install", "--download-only", "--reinstall", "--no-install-recommends", *_PACKAGES
        )
        for package in Path(scratch, "archives").glob("*.deb"):
            _run("dpkg-deb", "--extract", package, root)
    (root / "fonts.conf").write_text(_FONTS.format(root))  # Last, so it marks a whole copy.


def options_for(root):
    folders = [root / "usr/lib/chromium", *root.glob("**/lib/*-linux-gnu*")]
    folders += root.glob("usr/lib/*-linux-gnu*/pulseaudio")
    return {
        "executable_path": root / "usr/lib/chromium/chromium-headless-shell",
        "env": {
            **os.environ,
            "LD_LIBRARY_PATH": os.pathsep.join(map(str, folders)),
            "FONTCONFIG_FILE": str(root / "fonts.conf"),
        },
    }


def launch_options():
    """For Playwright's `launch`. With no browser to be had, this fails: nothing is skipped."""
    if found := next(filter(None, map(shutil.which, NAMES)), None):
        return {"executable_path": found}
    if not _is_debian():
        _run(sys.executable, "-m", "playwright", "install", "--only-shell", "chromium")
        return {}
    root = cache_folder(Account()) / "chromium"
    with root.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (root / "fonts.conf").exists():
            unpack_debian(root)
    return options_for(root)


async def press(page, name, role="link"):
    async with page.expect_navigation():
        await page.get_by_role(role, name=name, exact=True).press("Enter")
