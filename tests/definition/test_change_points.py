"""Change points, and the version calls that are refused."""

import sys

import pytest

from driftway.definition import check_call_site
from driftway.model.changes import ChangePoint
from driftway.model.errors import DefinitionError
from tests.definition.samples import workflow


def test_each_call_is_listed_with_its_range_and_location(projects):
    definition = projects.define(
        {
            "app.py": """
                from lib.steps import tax
                class W(Workflow, name="checkout", queue="shop"):
                    async def handle(self):
                        for _ in range(3):
                            patched("a", in_flight=bool(self))
                        get_version("b", DEFAULT_VERSION, 2)
                        tax(), tax()
            """,
            "lib/steps.py": "def tax(): deprecate_patch('c')",
        }
    )
    assert (definition.name, definition.queue) == ("checkout", "shop")
    assert definition.change_points == {
        "a": ChangePoint("a", "patched", -1, 1, "app.py:6"),
        "b": ChangePoint("b", "get_version", -1, 2, "app.py:7"),
        "c": ChangePoint("c", "deprecate_patch", 1, 1, "lib/steps.py:2"),
    }


@pytest.mark.parametrize(
    ("before", "call"),
    [
        ("import driftway.workflow", "driftway.workflow.get_version('id', -1, 2)"),
        ("from driftway import workflow as w", "w.get_version('id', w.DEFAULT_VERSION, 2)"),
        ("from driftway.workflow import get_version as v", "v('id', -1, +2)"),
        ("", "from driftway.workflow import get_version as v; v('id', -1, 2)"),
        ("v = get_version", "v('id', -1, 2)"),
        ("", "v = get_version; v('id', -1, 2)"),
        ("", "get_version(max_supported=2, change_id='id', min_supported=-1)"),
        ("ID: str = 'id'; LOW, HIGH = DEFAULT_VERSION, 2", "get_version(ID, LOW, HIGH)"),
        ("from ids import ID, NEWEST", "get_version(ID, -1, NEWEST)"),
        ("import ids", "ids.get_version(ids.ID, -1, ids.NEWEST)"),
        ("I = 'i'; ID = f'{I}' + 'd'; OLD = 1", "get_version(ID, -OLD, OLD + 1)"),
    ],
)
def test_call_is_found_however_it_is_written(projects, before, call):
    files = {"app.py": workflow(call, before), "ids.py": "ID = 'id'\nNEWEST = 2"}
    point = projects.define(files).change_points["id"]
    assert (point.kind, point.min_supported, point.max_supported) == ("get_version", -1, 2)


def test_function_that_only_shares_the_name_is_no_change_point(projects):
    assert projects.define(workflow("patched(self)", "def patched(x): pass")).change_points == {}


@pytest.mark.parametrize(
    ("before", "call", "says"),
    [
        ("", "patched(self.id)", "`self.id`, which is not a constant"),
        ("", "name = 'a'; patched(name)", "`name`, which is not a constant"),
        ("", "patched(f'a-{self}')", "not a constant"),
        ("import datetime; ID = str(datetime.date.today())", "patched(ID)", "`ID`, which is not"),
        ("import os; B = os.environ.get('B'); ID = f'a-{B}'", "patched(ID)", "not a constant"),
        ("import random; ID = 'a' + str(random.random())", "patched(ID)", "not a constant"),
        ("import sys", "patched(sys.platform)", "not a constant"),
        ("ID = 'a'; ID += 'b'", "patched(ID)", "not a constant"),
        ("ID = 'a'; globals()['ID'] = 'b'", "patched(ID)", "not a constant"),
        ("ID = 'a'\nif Workflow: ID = 'b'", "patched(ID)", "not a constant"),
        ("ID = 'a'\ndef f():\n  global ID; ID = 'b'", "patched(ID)", "not a constant"),
        ("N = len('ab')", "get_version('a', 1, N)", "max_supported of change 'a' is `N`"),
        ("", "get_version('a', *self)", "min_supported of change 'a'"),
        ("", "patched(**self)", "change id is not written"),
        ("", "patched('')", "change id '' is not valid"),
        ("", "patched(7)", "change id 7 is not valid"),
        ("", r"patched('a\0')", "no control characters"),
        ("", r"patched('a\n')", "no control characters"),
        ("", f"patched('{'a' * 256}')", "1 to 255 characters"),
        ("", "get_version('a', '1', True)", "Use integers"),
        ("", "get_version('a', 2, 1)", "'a' has min_supported 2 above max_supported 1"),
        ("", "patched('a'); patched('a')", "'a' is also used at app.py:"),
        ("", "patched('a'); get_version('a', 1, 2)", "'a' is also used at app.py:"),
    ],
)
def test_invalid_call_is_refused_in_one_line(projects, before, call, says):
    with pytest.raises(DefinitionError) as refusal:
        projects.define(workflow(call, before))
    message = str(refusal.value)
    assert message.startswith(f"app.py:{5 + before.count(chr(10)) - (not before)}: ")
    assert says in message
    assert "\n" not in message


def test_two_workflows_may_share_an_id(projects):
    other = "class Other(Workflow):\n    async def handle(self): patched('a')"
    definition = projects.define(workflow("patched('a'); await child(Other)", other))
    assert definition.change_points["a"].location == "app.py:6"


@pytest.mark.parametrize(
    "handler",
    [
        "@signal\n    def on(self): patched('a')",
        "@query(name='q')\n    def on(self): return patched('a')",
        "@update\n    async def on(self): [patched('a') for _ in ()]",
        "@update\n    def u(self): pass\n    @u.validator\n    def on(self): patched('a')",
        "def inherited(self): patched('a')",
    ],
)
def test_call_in_a_handler_is_refused(projects, handler):
    base = "class Base(Workflow):\n    @signal\n    def inherited(self): pass"
    with pytest.raises(DefinitionError, match=r"app.py:\d+: patched\('a'\) .* handler W\.\w+\."):
        projects.define(workflow("pass", base, "Base") + "    " + handler)


def version_call(*args, **keywords):
    check_call_site(sys._getframe(1))
    return True


@pytest.mark.parametrize(
    "call", ["call('a')", "call(ID, -1, 2, in_flight=x)", "str(x) and str(call(\nchange_id=ID))"]
)
def test_dynamic_call_with_constants_passes(projects, call):
    module = projects.load(f"ID = 'a'\ndef run(call, x): return {call}")
    assert module.run(version_call, 1)
    assert module.run(version_call, 2)


@pytest.mark.parametrize(
    "call", ["call(x)", "call('a', -1, x)", "call(*[x])", "call('a') + call(x)"]
)
def test_dynamic_call_with_a_variable_is_refused_every_time(projects, call):
    module = projects.load(f"def run(call, x): return {call}")
    for _ in range(2):
        with pytest.raises(DefinitionError, match=r"app.py:2: .* not a constant"):
            module.run(version_call, 1)


def test_dynamic_call_with_no_source_is_refused():
    with pytest.raises(DefinitionError, match="cannot be read"):
        eval("call('a')", {"call": version_call})
