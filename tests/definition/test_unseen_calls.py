"""Version calls in libraries and in modules with no source."""

import py_compile
import sys

import pytest

from driftway.definition import define
from driftway.model.errors import DefinitionError

APP = """
    from steps import pay
    class W(Workflow):
        async def handle(self):
            return pay()
"""


def load(projects, call, *, installed):
    steps = f"def pay(): return inner()\ndef inner(): return {call}\ndef unused(): patched('u')"
    place = "site-packages/steps.py" if installed else "steps.py"
    folder = projects.write({"app.py": APP, place: steps})
    if not installed:
        py_compile.compile(folder / place, folder / "steps.pyc")
        (folder / place).unlink()
    sys.path[:0] = [str(folder), str(folder / "site-packages")]
    return define(__import__("app").W)


@pytest.mark.parametrize(
    ("call", "installed", "message"),
    [
        ("patched('x')", True, r"steps.py:3: patched\('x'\) is in a library"),
        ("get_version('x', -1, 2)", True, "Pass in_flight=True"),
        ("patched('x')", False, "steps.inner makes a version call"),
    ],
)
def test_a_call_whose_answer_would_be_a_guess_is_refused(projects, call, installed, message):
    with pytest.raises(DefinitionError, match=message):
        load(projects, call, installed=installed)


@pytest.mark.parametrize(
    ("call", "installed"),
    [("patched('x', in_flight=True)", True), ("deprecate_patch('x')", True), ("1", False)],
)
def test_other_code_is_accepted_and_stays_out_of_the_fingerprint(projects, call, installed):
    assert load(projects, call, installed=installed).change_points == {}
