"""The operating system user that Postgres runs as, since it refuses to run as root."""

import os
import pwd
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from driftway.model.errors import UnavailableError

# `postgres` comes first because unrelated daemons share the other two.
_UNPRIVILEGED = ("postgres", "nobody", "daemon")


@dataclass(frozen=True, slots=True)
class Account:
    """A user to run programs as. Without ids, it is the current user."""

    uid: int | None = None
    gid: int | None = None

    @property
    def is_current(self) -> bool:
        return self.uid is None

    def output_of(self, command: Sequence[str | Path]) -> str | None:
        """Return a short command's output, or None if this user cannot run it or it fails."""
        try:
            return subprocess.run(
                command,
                user=self.uid,
                group=self.gid,
                extra_groups=None if self.is_current else [],
                env=server_environment(),
                cwd="/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="replace",
                timeout=30,
                check=True,
            ).stdout
        except (OSError, subprocess.SubprocessError):
            return None

    def can_enter(self, folder: Path) -> bool:
        if self.is_current:
            return os.access(folder, os.X_OK)
        # Try it as that user: the mode bits alone would miss access control lists.
        return self.output_of(["/bin/sh", "-c", 'cd "$1"', "sh", folder]) is not None

    def make_private_folder(self, folder: Path) -> None:
        folder.mkdir(mode=0o700)
        if self.uid is not None and self.gid is not None:
            os.chown(folder, self.uid, self.gid, follow_symlinks=False)


def postgres_account() -> Account:
    """Return the current user or, when running as root, an existing unprivileged user."""
    if os.geteuid() != 0:
        return Account()
    for name in _UNPRIVILEGED:
        with suppress(KeyError):
            entry = pwd.getpwnam(name)
            if entry.pw_uid != 0:
                return Account(entry.pw_uid, entry.pw_gid)
    raise UnavailableError(
        f"Postgres does not run as root, and none of the users {', '.join(_UNPRIVILEGED)} exists. "
        "Run this as a normal user."
    )


def server_environment() -> dict[str, str]:
    """Return a minimal environment, so that neither PG* variables nor secrets reach a server."""
    passed = ("PATH", "LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH")
    inherited = {name: os.environ[name] for name in passed if name in os.environ}
    return {**inherited, "LC_ALL": "C", "TZ": "UTC"}
