"""Find server binaries on this machine, or fetch them from conda-forge."""

import importlib.util
import os
import re
import signal
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from driftway.devserver.account import Account, postgres_account
from driftway.devserver.keeper import Keeper
from driftway.devserver.paths import cache_folder
from driftway.model.errors import UnavailableError

OLDEST_POSTGRES = 15
OLDEST_REDIS = 7

DEBIAN_POSTGRES = Path("/usr/lib/postgresql")
"""Where Debian and Ubuntu install Postgres, which is not on PATH."""
_DONE = ".complete"
_FETCH_SECONDS = 1800


@dataclass(frozen=True, slots=True)
class _Package:
    title: str
    spec: str
    folder: str
    alternative: str
    """What the user can install instead."""


@dataclass(frozen=True, slots=True)
class Binaries:
    """Locates each server's programs: on PATH, then in the cache, and last by downloading them."""

    keeper: Keeper
    on_progress: Callable[[str], None] | None

    def postgres(self, account: Account, major: int | None) -> Path:
        """Return a folder with `postgres` and `initdb` for `account`, of version `major` if set."""

        def pick(folders: Iterable[Path]) -> Path | None:
            for folder in folders:
                program = Path(os.path.realpath(folder / "postgres"))
                found = _major(program, account, r"\(PostgreSQL\) (\d+)")
                suits = found >= OLDEST_POSTGRES if major is None else found == major
                if suits and program.with_name("initdb").exists():
                    return program.parent
            return None

        if major is None:
            spec, title = f"postgresql>={OLDEST_POSTGRES}", "Postgres"
            package = _Package(title, spec, "postgresql", f"Postgres {OLDEST_POSTGRES} or later")
        else:
            spec, title = f"postgresql={major}", f"Postgres {major}"
            package = _Package(title, spec, f"postgresql-{major}", title)
        debian = sorted(DEBIAN_POSTGRES.glob("*/bin"), reverse=True)
        return pick([*_path_folders(), *debian]) or self._from_conda(package, pick)

    def redis(self) -> Path:
        """Return the path of `redis-server` or `valkey-server`."""

        def pick(folders: Iterable[Path]) -> Path | None:
            for folder in folders:
                for program in (folder / "redis-server", folder / "valkey-server"):
                    if _major(program, Account(), r" v=(\d+)") >= OLDEST_REDIS:
                        return program
            return None

        alternative = f"Valkey or Redis {OLDEST_REDIS} or later"
        package = _Package("Valkey", "valkey-server", "valkey", alternative)
        return pick(_path_folders()) or self._from_conda(package, pick)

    def _from_conda(self, package: _Package, pick: Callable[[Iterable[Path]], Path | None]) -> Path:
        cache = cache_folder(postgres_account())
        fetched = sorted(done.with_name("bin") for done in cache.glob(f"*/{_DONE}"))
        if found := pick(fetched):
            return found
        prefix = cache / package.folder
        self._fetch(package, prefix)
        if found := pick([prefix / "bin"]):
            return found
        raise UnavailableError(
            f"The {package.title} in {prefix} does not run. "
            f"Delete that folder to fetch it again, or install {package.alternative}."
        )

    def _fetch(self, package: _Package, prefix: Path) -> None:
        if importlib.util.find_spec("rattler") is None:
            raise UnavailableError(
                f"{package.title} is not installed, and fetching it needs py-rattler. Install "
                f"Driftway's extra `local` (or `pip install py-rattler`), or {package.alternative}."
            )
        if self.on_progress:
            self.on_progress(f"Fetching {package.title} from conda-forge (once)")
        script = Path(__file__).with_name("fetch_main.py")
        child = self.keeper.spawn(
            [sys.executable, "-P", script, package.spec, prefix, prefix / _DONE],
            log=self.keeper.scratch / f"fetch-{package.folder}.log",
            account=Account(),
            stop_signal=signal.SIGKILL,
            environment=os.environ,  # For proxies and certificates.
        )
        if child.wait(_FETCH_SECONDS) != 0:
            raise UnavailableError(
                f"Could not fetch {package.title} from conda-forge: {child.failure_reason()}. "
                f"Check the network, or install {package.alternative}."
            )


def _path_folders() -> list[Path]:
    return [Path(folder).absolute() for folder in os.get_exec_path() if folder]


def _major(program: Path, account: Account, pattern: str) -> int:
    """Return the program's major version, or 0 if it is missing or `account` cannot run it."""
    if not os.access(program, os.X_OK):
        return 0
    found = re.search(pattern, account.output_of([program, "--version"]) or "")
    return int(found[1]) if found else 0
