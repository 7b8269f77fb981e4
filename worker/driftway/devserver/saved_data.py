"""A project's Postgres data, kept between starts."""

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

_ROOT_DATA = Path("/var/lib/driftway")
_SHUTDOWN_SECONDS = 60


@dataclass(frozen=True, slots=True)
class KeptData:
    home: Path
    """Private to `account`. The cluster is inside it."""
    account: Account
    log: Path
    lock: int
    """A locked descriptor, to be held open for as long as a server may be running."""


@contextmanager
def kept_data(project: Path, account: Account) -> Iterator[KeptData]:
    """Take the project's data for this process alone."""
    if not project.is_dir():
        raise UnavailableError(f"Cannot keep data for {project}: it is not a folder. Create it.")
    state = project / ".driftway"
    state.mkdir(exist_ok=True)
    if not (state / ".gitignore").exists():
        (state / ".gitignore").write_text("*\n")

    # Two locks tell a live owner, which is refused at once, from a dead one whose Postgres
    # is still shutting down, which is worth the wait.
    with (
        _locked(state / "owner.lock", project, patience=0),
        _locked(state / "postgres.lock", project, patience=_SHUTDOWN_SECONDS) as lock,
    ):
        home = _choose_home(state, account)
        if home.exists():
            account = _owner_of(home, account)
        else:
            account.make_private_folder(home)
        log = state / "postgres.log"
        log.unlink(missing_ok=True)
        yield KeptData(home, account, log, lock)


@contextmanager
def _locked(path: Path, project: Path, *, patience: float) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        deadline = time.monotonic() + patience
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
            # Closing would not be enough if this process has forked.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def _choose_home(state: Path, account: Account) -> Path:
    inside = state / "postgres"
    key_file = state / "postgres.key"
    if account.is_current or inside.exists():
        return inside
    if not key_file.exists():
        if account.can_enter(state):
            return inside
        key_file.write_text(secrets.token_hex(8))
    # The random part makes deleting .driftway a fresh start here too, and the path keeps
    # a copy of the project away from the original's data.
    key = hashlib.sha256(os.fsencode(state) + key_file.read_bytes()).hexdigest()[:16]
    _ROOT_DATA.parent.mkdir(exist_ok=True)
    claim_folder(_ROOT_DATA, 0o711)
    return _ROOT_DATA / key


def _owner_of(home: Path, usual: Account) -> Account:
    """Postgres opens only data that its own user owns."""
    found = home.stat()
    owner = usual if usual.is_current else Account(found.st_uid, found.st_gid)
    if not owner.can_enter(home):
        raise UnavailableError(
            f"Postgres cannot reach its data in {home}, which belongs to user {found.st_uid}. "
            "Run as the user who made it and where it was made, or delete it to start empty."
        )
    return owner
