"""Where sockets, throwaway data and fetched binaries go."""

import os
import stat
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from driftway.devserver.account import Account
from driftway.model.errors import UnavailableError

# macOS limits a socket's path to 103 bytes, and we add up to 40 to the temporary folder's path.
_LONGEST_TEMPORARY_PATH = 60


def make_scratch_folder(account: Account) -> Path:
    """Create a folder for sockets, logs and temporary data, which `account` can enter."""
    candidates = [Path(tempfile.gettempdir()).absolute(), Path("/tmp"), Path("/var/tmp")]
    for parent in candidates:
        fits = len(os.fsencode(parent)) <= _LONGEST_TEMPORARY_PATH
        # Postgres and its clients read a socket folder as a comma list, and asyncpg splits at ":".
        plain = not set(str(parent)) & set(',":')
        if fits and plain and os.access(parent, os.W_OK) and account.can_enter(parent):
            folder = Path(tempfile.mkdtemp(prefix="driftway-", dir=parent))
            if not account.is_current:
                folder.chmod(0o711)
            return folder
    raise UnavailableError(
        f"None of {', '.join(map(str, candidates))} can hold the local servers' sockets. "
        "Set TMPDIR to a short path that every user can enter."
    )


def cache_folder(account: Account) -> Path:
    """Return the folder for downloaded binaries, which only we can write and `account` can read."""
    for folder in _cache_candidates(account):
        with suppress(OSError):
            folder.parent.mkdir(parents=True, exist_ok=True)
            if account.can_enter(folder.parent):
                claim_folder(folder, 0o700 if account.is_current else 0o755)
                if account.can_enter(folder):
                    return folder
    raise UnavailableError(
        "There is no safe folder for the local servers' binaries. "
        "Set XDG_CACHE_HOME to a folder of your own."
    )


def _cache_candidates(account: Account) -> Iterator[Path]:
    chosen = Path(os.environ.get("XDG_CACHE_HOME", ""))
    if chosen.is_absolute():
        yield chosen / "driftway"
    if not account.is_current:
        yield Path("/var/cache/driftway")
    else:
        with suppress(RuntimeError):  # A container's user may have no home.
            caches = "Library/Caches" if sys.platform == "darwin" else ".cache"
            yield Path.home() / caches / "driftway"
    yield Path(f"/var/tmp/driftway-{os.geteuid()}")


def claim_folder(folder: Path, mode: int) -> None:
    """Create a folder, or check that no other user can write to the existing one."""
    with suppress(FileExistsError):
        folder.mkdir(mode=mode)
        folder.chmod(mode)  # mkdir's mode was reduced by the umask.
    found = folder.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise PermissionError(f"{folder} is not a folder that only this user can change")
