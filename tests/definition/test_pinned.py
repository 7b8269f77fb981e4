"""The fingerprint is a stored format: if these fail, fix the code, not the expected values."""

from pathlib import Path

import pytest

from driftway.definition import define
from tests.definition.pythons import run_on, versions

# Not a .py file, so that no formatter tidies away the spellings that it is there to hold.
SAMPLE = Path(__file__).with_name("pinned_sample.txt").read_bytes()
PINNED = "sha256:574216f839113d256bf3301006c0d36d9a40273f7fafc0a021e311cb6e046405"

TYPE_PARAMETERS = """
from driftway.definition import define
from driftway.workflow import Workflow

class Item: pass
type Items[T: Item] = list[T]
def first[T: Item, *Ts, **P](items: Items[T]) -> T: return f"{items["a"]}"
class Holder[T]:
    def get[U](self) -> T | U: return first(self)
class W(Workflow):
    async def handle(self): return Holder().get()

print(define(W).fingerprint)
"""
PINNED_TYPE_PARAMETERS = "sha256:ead2ef14b4a40c4e351ca7533e9e4964e718d0f251a2b8e4ba55303b196bedb9"


def test_sample_has_the_pinned_fingerprint_when_imported(projects):
    definition = define(projects.load(SAMPLE).Checkout)
    assert definition.fingerprint == PINNED
    assert set(definition.change_points) == {"validate-v1", "old-tax", "pricing-v2"}


@pytest.mark.parametrize("version", versions())
def test_sample_has_it_as_a_script_on_every_python_and_hash_seed(projects, version):
    script = projects.write(SAMPLE) / "app.py"
    for seed, flags in (("1", []), ("4242", ["-OO"])):
        assert run_on(version, [*flags, script], {"PYTHONHASHSEED": seed}).strip() == PINNED


@pytest.mark.parametrize("version", versions()[1:])
def test_syntax_from_3_12_is_pinned_too(projects, version):
    script = projects.write(TYPE_PARAMETERS) / "app.py"
    assert run_on(version, [script]).strip() == PINNED_TYPE_PARAMETERS
