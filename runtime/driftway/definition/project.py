"""Deciding which modules belong to the user's project, and which are libraries.

The answer must be the same in a checkout and after the project is installed. So it depends on
packages and distributions: being in site-packages does not make a module a library.
"""

import csv
import json
import sys
import sysconfig
from contextlib import suppress
from functools import cached_property, lru_cache
from pathlib import Path
from urllib.parse import unquote, urlsplit

from driftway.definition.sources import Namespace

_STANDARD_LIBRARY = {Path(sysconfig.get_path(name)).resolve() for name in ("stdlib", "platstdlib")}
_SITE_FOLDERS = frozenset({"site-packages", "dist-packages"})
_CACHE_SIZE = 16_384


class Project:
    """The project that contains the module whose globals are `home`."""

    def __init__(self, home: Namespace) -> None:
        file = home.get("__file__")
        name = getattr(home.get("__spec__"), "name", None) or home.get("__name__", "")
        self._home = _path(file) if file else None
        self._package = self._home and _top_package(name, self._home)
        self._owned: dict[tuple[str, str], bool] = {}
        self.key = self._package or (self._home and self._home.parent, self._distribution)
        """Equal for all modules of one project, so that they can share a scanner."""

    def owns(self, name: str, file: str) -> bool:
        if (name, file) not in self._owned:
            self._owned[name, file] = self._decide(name, _path(file))
        return self._owned[name, file]

    def owns_loaded(self, namespace: Namespace) -> bool:
        name, file = namespace.get("__name__", ""), namespace.get("__file__")
        if isinstance(file, str):
            return self.owns(name, file)
        # With no file, it is a built-in module or a namespace package, unless it has no spec.
        return namespace.get("__spec__") is None

    def _decide(self, name: str, path: Path) -> bool:
        if path == self._home or self._package in _folders(path):
            return True
        if name.partition(".")[0] == "driftway":
            return False
        if _in_site_folder(path):
            return path in self._installed
        if not _STANDARD_LIBRARY.isdisjoint(_folders(path)):
            return False
        return _distribution_of(path) in (None, self._distribution)

    @cached_property
    def _installed(self) -> set[Path]:
        """The files that the project's distribution lists in its RECORD."""
        if (distribution := self._distribution) is None:
            return set()
        records = _records(*_cache_key(distribution.parent))
        return {distribution.parent / file for file in records if distribution in records[file]}

    @cached_property
    def _distribution(self) -> Path | None:
        return self._home and _distribution_of(self._home)


# Each worker that starts asks about every loaded module, and pathlib is slow.
@lru_cache(maxsize=_CACHE_SIZE)
def _path(file: str) -> Path:
    # Only the folder is resolved: an installer may fill site-packages with links to its cache.
    path = Path(file)
    return path.parent.resolve() / path.name


@lru_cache(maxsize=_CACHE_SIZE)
def _folders(path: Path) -> frozenset[Path]:
    return frozenset(path.parents)


def _in_site_folder(path: Path) -> bool:
    return not _SITE_FOLDERS.isdisjoint(path.parts)


def _top_package(name: str, path: Path) -> Path | None:
    """Return the outermost regular package. Unrelated projects can share a namespace package."""
    parts = name.split(".")
    packages = parts if path.stem == "__init__" else parts[:-1]
    top = None
    for part, folder in zip(reversed(packages), path.parents, strict=False):
        if part == folder.name and (folder / "__init__.py").exists():
            top = folder
    return top


def _distribution_of(path: Path) -> Path | None:
    """Return the `.dist-info` folder of the distribution that has this file, editable or not."""
    if recorded := _recorded_by(path):
        return recorded[0]
    if _in_site_folder(path):
        return None
    checkouts: dict[Path, Path] = {}
    for entry in reversed(sys.path):
        checkouts |= _editables(*_cache_key(Path(entry)))
    return next((checkouts[folder] for folder in path.parents if folder in checkouts), None)


def _recorded_by(path: Path) -> list[Path]:
    return [
        distribution
        for folder in path.parents
        for distribution in _records(*_cache_key(folder)).get(
            path.relative_to(folder).as_posix(), ()
        )
    ]


def _cache_key(folder: Path) -> tuple[Path, int]:
    """Return a cache key that changes when a package is installed into the folder."""
    try:
        return folder, folder.stat().st_mtime_ns
    except OSError:
        return folder, 0


@lru_cache(maxsize=256)
def _records(folder: Path, _stamp: int) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for distribution in sorted(folder.glob("*.dist-info")):
        with suppress(OSError, ValueError, csv.Error):
            for row in csv.reader((distribution / "RECORD").read_text("utf-8").splitlines()):
                if row and row[0].endswith(".py"):
                    files.setdefault(row[0], []).append(distribution)
    return files


@lru_cache(maxsize=256)
def _editables(folder: Path, _stamp: int) -> dict[Path, Path]:
    checkouts: dict[Path, Path] = {}
    for file in sorted(folder.glob("*.dist-info/direct_url.json")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            origin = json.loads(file.read_bytes())
            if origin["dir_info"]["editable"]:
                checkouts[Path(unquote(urlsplit(origin["url"]).path)).resolve()] = file.parent
    return checkouts
