"""A project's Postgres data, which `dw dev` saves between starts."""

import fcntl
import hashlib
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from driftway.devserver.account import Account
from driftway.devserver.paths import claim_folder
from driftway.model.errors import UnavailableError

ROOT_DATA = Path("/var/lib/driftway")
"""Where root saves the data of a project whose folder Postgres's user cannot enter."""
_SHUTDOWN_SECONDS = 60


@dataclass(frozen=True, slots=True)
class SavedData:
    home: Path
    """The folder that holds the cluster. Only `account` can access it."""
    account: Account
    log: Path
    lock: int
    """A locked file descriptor, which must stay open for as long as a server may be running."""


@contextmanager
def lock_saved_data(project: Path, account: Account) -> Iterator[SavedData]:
    """Lock the project's data for this process, creating its folder if needed."""
    if not project.is_dir():
        raise UnavailableError(f"Cannot keep data for {project}: it is not a folder. Create it.")
    state = project / ".driftway"
    state.mkdir(exist_ok=True)
    if not (state / ".gitignore").exists():
        (state / ".gitignore").write_text("*\n")

    # Two locks distinguish two cases. If another owner is alive, fail at once. If it has died and
    # its Postgres is still shutting down, wait.
    with (
        _locked(state / "owner.lock", project, timeout=0),
        _locked(state / "postgres.lock", project, timeout=_SHUTDOWN_SECONDS) as lock,
    ):
        home = data_folder(state, account)
        if home.exists():
            account = _owner_of(home, account)
        else:
            account.make_private_folder(home)
        log = state / "postgres.log"
        log.unlink(missing_ok=True)
        yield SavedData(home, account, log, lock)


@contextmanager
def _locked(path: Path, project: Path, *, timeout: float) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        deadline = time.monotonic() + timeout
        while True:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    holder = path.read_text().strip() or "unknown"
                    raise UnavailableError(
                        f"Local servers for {project} are already running (process {holder}). "
                        "Use those, or stop that process first."
                    ) from None
                time.sleep(0.02)
        os.ftruncate(descriptor, 0)
        os.write(descriptor, f"{os.getpid()}\n".encode())
        try:
            yield descriptor
        finally:
            # Unlock explicitly: a fork of this process would keep the lock after a close.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def data_folder(state: Path, account: Account) -> Path:
    """Return the folder for the cluster: inside the project, if `account` can reach it there."""
    inside = state / "postgres"
    key_file = state / "postgres.key"
    if account.is_current or inside.exists():
        return inside
    if not key_file.exists():
        if account.can_enter(state):
            return inside
        key_file.write_text(secrets.token_hex(8))
    # The random key means that deleting .driftway also starts with empty data here. The path keeps
    # a copy of the project from using the original's data.
    key = hashlib.sha256(os.fsencode(state) + key_file.read_bytes()).hexdigest()[:16]
    ROOT_DATA.parent.mkdir(exist_ok=True)
    claim_folder(ROOT_DATA, 0o711)
    return ROOT_DATA / key


def _owner_of(home: Path, usual: Account) -> Account:
    """Return the account that owns the data, since Postgres opens only its own user's data."""
    found = home.stat()
    owner = usual if usual.is_current else Account(found.st_uid, found.st_gid)
    if not owner.can_enter(home):
        raise UnavailableError(
            f"Postgres cannot reach its data in {home}, which belongs to user {found.st_uid}. "
            "Run as the user who made it and where it was made, or delete it to start empty."
        )
    return owner
