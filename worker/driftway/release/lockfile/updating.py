"""Decide which builds a lock file keeps when the code changes."""

from collections.abc import Iterable, Sequence

from msgspec import structs
from msgspec.structs import replace

from driftway.model.contracts import Contract
from driftway.model.errors import UsageError
from driftway.release.lockfile.format import LockedBuild
from driftway.release.lockfile.generating import Generated


def without(builds: Sequence[LockedBuild], dropped: Iterable[str]) -> list[LockedBuild]:
    """Return the builds that `dropped` does not name, by label or by name alone."""
    names = {name.strip() for name in dropped}
    if unknown := names - {name for build in builds for name in (build.name, build.label)}:
        raise UsageError(
            f"The lock file has no build {min(unknown)!r} to drop. "
            f"It has: {', '.join(build.label for build in builds) or 'none'}."
        )
    return [build for build in builds if names.isdisjoint((build.name, build.label))]


def updated(
    locked: Sequence[LockedBuild], kept: Sequence[LockedBuild], generated: Iterable[Generated]
) -> tuple[LockedBuild, ...]:
    """Return the `kept` builds together with today's. `locked` has the dropped ones too."""
    known = {(build.kind, build.name) for build in locked}
    builds = list(kept)
    for today in generated:
        key = today.build.kind, today.build.name
        own = (build for build in builds if (build.kind, build.name) == key)
        last = max(own, key=lambda build: build.number, default=None)
        number = 1 if last is None else last.number + 1
        if last is not None and _stands_for(today.build, last):
            builds.remove(last)
            number = last.number
        # Runs may be older than the first lock file. From then on, it has their real builds.
        added = [today.build] if key in known else [*today.older, today.build]
        builds += [replace(build, number=n) for n, build in enumerate(added, number)]
    return tuple(sorted(builds, key=lambda build: (build.name, build.kind, build.number)))


def _stands_for(new: LockedBuild, old: LockedBuild) -> bool:
    """Return whether the new build's runs take the same branches, and hold the same data."""
    return (
        new.change_points == old.change_points
        and new.queue == old.queue
        and _only_adds(new.contract, old.contract)
    )


def _only_adds(new: Contract, old: Contract) -> bool:
    return all(
        all(now.get(name) == entry for name, entry in before.items())
        if isinstance(before, dict)
        else now == before
        for now, before in zip(structs.astuple(new), structs.astuple(old), strict=True)
    )
