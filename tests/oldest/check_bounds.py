"""Only scripts/check-oldest names this file, because it holds only in that environment."""

from importlib.metadata import metadata, requires, version

from packaging.requirements import Requirement
from packaging.version import Version


def test_each_dependency_is_installed_at_exactly_its_lower_bound():
    extras = set(metadata("driftway").get_all("Provides-Extra")) - {"pydantic-ai"}
    bounds = {
        needed.name: Version(bound.version)
        for needed in map(Requirement, requires("driftway"))
        if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in extras)
        for bound in needed.specifier
        if bound.operator == ">="
    }
    assert {"redis", "starlette", "cryptography"} <= bounds.keys()
    assert {name: Version(version(name)) for name in bounds} == bounds
