"""What changes a fingerprint, and what does not."""

import gc
import importlib.util
import linecache
import os
import re
import sys
import weakref
import zipfile
from importlib.machinery import FileFinder, SourceFileLoader
from pathlib import Path

import pytest

from driftway.definition import define
from driftway.model.errors import DefinitionError
from driftway.workflow import Workflow, activity, patched
from tests.definition.samples import workflow

HELPER = "def helper(): return 1111\n"
CLASS = "class Thing:\n    def go(self): return 1111\n"
WRAP = "def wrap(fn):\n    def inner(*args): return fn(*args)\n    return inner\n"
CHARGE = "@activity\nasync def charge(): return 1111\n"
OTHER = "class Other(Workflow):\n    async def handle(self): return 1111\n"

# Each has the number 1111 in code that the workflow reaches.
COVERED = {
    "body": workflow("return 1111"),
    "helper": workflow("helper()", HELPER),
    "cycle": workflow("ping()", "def ping(): pong()\ndef pong(): ping(1111)"),
    "class": workflow("Thing().go()", CLASS),
    "base of a helper class": workflow("Sub()", CLASS + "class Sub(Thing): pass"),
    "mixin": workflow("pass", CLASS, "Thing, Workflow"),
    "base that is a workflow": workflow("pass", OTHER, "Other"),
    "computed base": workflow("pass", CLASS, "globals()['Thing'], Workflow"),
    "module attribute": {"app.py": workflow("h.helper()", "import h"), "h.py": HELPER},
    "star import": {"app.py": workflow("helper()", "from h import *"), "h.py": HELPER},
    "local import": {"app.py": workflow("from h import helper\nhelper()"), "h.py": HELPER},
    "namespace package": {"app.py": workflow("import p.h\np.h.helper()"), "p/h.py": HELPER},
    "submodule": {
        "app.py": workflow("from p import h\nh.helper()"),
        "p/__init__.py": "",
        "p/h.py": HELPER,
    },
    "re-export": {
        "app.py": workflow("p.helper(); p.h.helper()", "import p"),
        "p/__init__.py": "from . import h\nfrom .h import helper",
        "p/h.py": HELPER,
    },
    "module that cannot be imported here": {
        "app.py": workflow("import h\nh.helper()"),
        "h.py": "import not_installed_anywhere\n" + HELPER,
    },
    "decorated helper": workflow("helper()", WRAP + "@wrap\n" + HELPER),
    "decorator": workflow("f()", "def deco(fn): return 1111 and fn\n@deco\ndef f(): pass"),
    "cache": workflow("helper()", "import functools\n@functools.cache\n" + HELPER),
    "partial": workflow("p()", HELPER + "import functools\np = functools.partial(helper)"),
    "rebound through a wrapper": workflow("helper()", WRAP + HELPER + "helper = wrap(helper)"),
    "singledispatch": workflow(
        "f(1)",
        "import functools\n@functools.singledispatch\ndef f(x): pass\n"
        "@f.register\ndef _(x: int): return 1111\n@f.register\ndef _(x: str): pass",
    ),
    "annotation": workflow("thing: Thing = None", CLASS),
    "quoted annotation": workflow("thing: 'list[Thing]' = []", CLASS),
    "import for type checking": {
        "app.py": workflow(
            "x: Thing", "import typing\nif typing.TYPE_CHECKING: from h import Thing"
        ),
        "h.py": CLASS,
    },
    "table": workflow("STEPS['a']()", HELPER + "STEPS = {'a': helper}"),
    "table of lambdas": workflow("STEPS[0]()", "STEPS = [lambda: 1111]"),
    "registry": workflow(
        "STEPS[0]()", "STEPS = []\ndef step(fn): STEPS.append(fn)\n@step\n" + HELPER
    ),
    "instance": workflow("THING.go()", CLASS + "THING = Thing()"),
    "attribute of an instance": workflow(
        "BOX.f()", HELPER + "class Box: __slots__ = ('f',)\nBOX = Box()\nBOX.f = helper"
    ),
    "instance of a library": workflow(
        "ADAPTER", CLASS + "import weakref\nADAPTER = weakref.ref(Thing)"
    ),
    "attached method": workflow("self.go()", HELPER) + "W.go = helper",
    "class attribute": HELPER + workflow("self.helper()") + "    helper = staticmethod(helper)",
    "branch not taken here": workflow(
        "f()", "if False:\n    def f(): return 1111\nelse:\n    def f(): pass"
    ),
    "closure": (
        HELPER + "def make(step):\n  class W(Workflow):\n    async def handle(self): step()\n"
        "  return W\nW = make(helper)"
    ),
    "renamed class": (
        "def make():\n  class V(Workflow):\n    async def handle(self): return 1111\n"
        "  V.__name__ = V.__qualname__ = 'W'\n  return V\nW = make()"
    ),
    "change id": workflow("patched(ID)", "ID = 'id-1111'"),
    "range": workflow("get_version('id', 1, NEWEST)", "NEWEST = 1111"),
    "name of an activity": workflow("await a()", "@activity(name='a1111')\nasync def a(): pass"),
}

# Each has 1111 where it must not count.
NOT_COVERED = {
    "comment": workflow("pass  # 1111"),
    "docstring": workflow("'1111'\nreturn 1"),
    "unused helper": workflow("pass", HELPER),
    "shadowed by a local": workflow("helper = 1\nreturn helper", HELPER),
    "shadowed in a comprehension": workflow("[helper for helper in ()]", HELPER),
    "replaced helper": workflow("helper()", HELPER + "def helper(): pass"),
    "activity": workflow("await charge.options(timeout=1)()", CHARGE),
    "activity in a table": workflow("await STEPS[0]()", CHARGE + "STEPS = [charge]"),
    "wrapped activity": workflow("await charge()", WRAP + "@wrap\n" + CHARGE),
    "activity made by a call": workflow("await a()", HELPER + "a = activity(helper)"),
    "activity made in a table": workflow("await A[0]()", HELPER + "A = [activity(helper)]"),
    "activity in the class": workflow("pass") + "    @activity\n    async def a(): return 1111",
    "lazily imported activity": {"app.py": workflow("import t\nawait t.charge()"), "t.py": CHARGE},
    "child workflow": workflow("await child(Other)", OTHER),
    "value of a module variable": workflow("return LIMIT", "LIMIT = 1111"),
    "literal type": workflow("x: Literal['Thing']", CLASS + "from typing import Literal"),
    "next lambda on the line": workflow(
        "STEPS[0]()", "STEPS = []\nSTEPS.append(lambda: 1 if W else 2); other = lambda: 1111"
    ),
    "namesake": workflow("return 1111") + workflow("return 1"),
    "later namesake": workflow("return 1") + "First = W" + workflow("return 1111") + "W = First",
}


def edited(files):
    if isinstance(files, str):
        return files.replace("1111", "2222")
    return {name: edited(text) for name, text in files.items()}


@pytest.mark.parametrize("files", COVERED.values(), ids=COVERED)
def test_an_edit_to_reached_code_changes_the_fingerprint(projects, files):
    before = projects.define(files).fingerprint
    assert re.fullmatch("sha256:[0-9a-f]{64}", before)
    assert projects.define(files).fingerprint == before
    assert projects.define(edited(files)).fingerprint != before


@pytest.mark.parametrize("files", NOT_COVERED.values(), ids=NOT_COVERED)
def test_an_edit_elsewhere_keeps_the_fingerprint(projects, files):
    assert projects.define(files).fingerprint == projects.define(edited(files)).fingerprint


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("return 'a'", 'return (u"a")'),
        ("return 'ab'", "return f'a' 'b'"),
        ("return f'a{self}b'", "return 'a' f'{ self :}' '' 'b'"),
        ("return 1000, 1.0", "return (0x3e8, 1.,)"),
        ("pass", "'Only a docstring.'"),
        ("a = b = 1; del a, b", "a = b = 1\ndel (a, b)"),
        ("x: list[int]", "x: 'list[int]'"),
        ("await asyncio.sleep(1)", "from asyncio import sleep as nap\nawait nap(1)"),
        ("import os.path\nos.path.join", "from os import path\npath.join"),
    ],
)
def test_spelling_keeps_the_fingerprint(projects, one, other):
    assert (
        projects.define(workflow(one)).fingerprint == projects.define(workflow(other)).fingerprint
    )


def test_similar_programs_have_different_fingerprints(projects):
    bodies = [
        *(f"return {value}" for value in ("0", "0.0", "0j", "False", "None", "''", "b''", "...")),
        *(f"return {value}" for value in ("'0'", "()", "[]", "self[1:]", "self[:1]", "{**self}")),
        *(f"return f'{{self{end}}}'" for end in ("", "!r", ":>2", "=")),
        *(f"match self:\n  case {value}: pass" for value in ("None", "False", "_")),
        "if self: self()\nself.a()",
        "if self: self(); self.a()",
        "from asyncio import sleep\nsleep",
        "from time import sleep\nsleep",
    ]
    assert len({projects.define(workflow(body)).fingerprint for body in bodies}) == len(bodies)


def test_layout_and_import_style_keep_the_fingerprint(projects):
    parts = HELPER + CHARGE + CLASS
    body = "{0}helper(); await {0}charge(); {0}Thing.go"
    layouts = [
        (workflow(body.format(""), parts), "app"),
        (workflow(body.format("")) + CLASS + CHARGE + HELPER, "app"),
        ({"app.py": workflow(body.format("x."), "import lib as x"), "lib.py": parts}, "app"),
        (
            {
                "p/__init__.py": "",
                "p/flows.py": workflow(
                    "from .lib import helper as h, charge, Thing\nh(); await charge(); Thing.go"
                ),
                "p/lib.py": parts,
            },
            "p.flows",
        ),
    ]
    assert len({projects.define(*layout).fingerprint for layout in layouts}) == 1


def test_swapping_two_helpers_of_one_name_changes_the_fingerprint(projects):
    def fingerprint(body):
        files = {"mail.py": "def send(): return 1", "sms.py": "def send(): return 2"}
        return projects.define({"app.py": workflow(body, "import mail, sms"), **files}).fingerprint

    assert fingerprint("mail.send(); sms.send()") != fingerprint("sms.send(); mail.send()")


def test_encodings_and_line_ends_keep_the_fingerprint(projects):
    text = workflow("return '''é\n'''", "from driftway.workflow import Workflow")
    files = [
        text.encode(),
        text.encode("utf-8-sig"),
        text.replace("\n", "\r\n").encode(),
        f"# coding: latin-1\n{text}".encode("latin-1"),
    ]
    assert len({projects.define(file).fingerprint for file in files}) == 1


def test_very_long_code_and_numbers_are_hashed(projects):
    body = "return " + " + ".join(["self"] * 900) + " + 0x" + "f" * 5000
    assert projects.define(workflow(body)).fingerprint.startswith("sha256:")


def test_lazy_proxies_are_not_evaluated(projects):
    proxy = "class Proxy:\n    def __getattribute__(self, name): raise OSError\ndb = Proxy()"
    assert projects.define(workflow("db.query()", proxy)).hazards == ()


def test_a_class_inside_a_test_reaches_its_neighbours():
    def build(change):
        @activity
        async def step():
            patched(change)

        if change == "old":

            def helper():
                return patched("old")
        else:

            def helper():
                return patched("new")

        class Local(Workflow):
            async def handle(self):
                helper()
                await step()

        return define(Local)

    assert list(build("old").change_points) == ["old"]
    assert list(build("new").change_points) == ["new"]
    assert build("new").fingerprint == build("newer").fingerprint != build("old").fingerprint


def test_module_loaded_by_path_zip_or_notebook_has_the_same_fingerprint(projects, monkeypatch):
    text = workflow("helper()", "from driftway.workflow import Workflow\n" + HELPER)
    expected = projects.define(text).fingerprint
    folder = projects.write(text)

    spec = importlib.util.spec_from_file_location("unlisted", folder / "app.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    assert define(module.W).fingerprint == expected

    with zipfile.ZipFile(folder / "app.zip", "w") as archive:
        archive.writestr("zipped.py", text)
    sys.path.insert(0, str(folder / "app.zip"))
    assert define(importlib.import_module("zipped").W).fingerprint == expected

    notebook = {"__name__": "notebook"}
    for name, cell in enumerate(text.replace("class W", "\0class W").split("\0")):
        name = f"<cell {name}>"
        monkeypatch.setitem(linecache.cache, name, (len(cell), None, cell.splitlines(True), name))
        exec(compile(cell, name, "exec"), notebook)
    assert define(notebook["W"]).fingerprint == expected


def test_class_with_no_source_is_refused_with_the_cure():
    namespace = {"__name__": "typed_in", "Workflow": Workflow}
    exec(workflow("pass"), namespace)
    made = type("Made", (Workflow,), {"handle": namespace["W"].handle})
    for cls in (namespace["W"], made):
        with pytest.raises(DefinitionError, match=r"has no source.*\.py file"):
            define(cls)


@pytest.mark.parametrize("edit", [("1111", "2222"), ("1111", "1 + 1"), ("class", "class class")])
@pytest.mark.parametrize("bytecode", [True, False])
def test_file_edited_after_import_is_refused(projects, monkeypatch, edit, bytecode):
    monkeypatch.setattr(sys, "dont_write_bytecode", not bytecode)
    app = projects.load(workflow("return 1111"))
    path = Path(app.__file__)
    path.write_text(path.read_text().replace(*edit))
    later = path.stat().st_mtime + 0.02  # File times are coarser than this test is long.
    os.utime(path, (later, later))
    with pytest.raises(DefinitionError, match=r"app.py:\d+: the file has changed.*Restart"):
        define(app.W)


class SelectiveHook(SourceFileLoader):
    """Loads every module, as beartype's import hook does, and rewrites some."""

    def source_to_code(self, data, path, *args, **keywords):
        return super().source_to_code(data.replace(b"7777", b"8888"), path, *args, **keywords)


def test_an_import_hook_hides_an_edit_only_in_a_file_that_it_rewrites(projects, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    hook = FileFinder.path_hook((SelectiveHook, [".py"]))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path_hooks", [hook, *sys.path_hooks])
        patch.setattr(sys, "path_importer_cache", dict(sys.path_importer_cache))
        rewritten = projects.load(workflow("return 7777"))
        assert 8888 in rewritten.W.handle.__code__.co_consts
        define(rewritten.W)
        app = projects.load(workflow("return 1111"))
    assert type(app.__loader__) is SelectiveHook
    Path(app.__file__).write_text(workflow("return 2222"))
    with pytest.raises(DefinitionError, match="the file has changed"):
        define(app.W)


def test_source_is_kept_from_the_first_scan_until_a_reload(projects, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    expected = projects.define(workflow("return 1111")).fingerprint
    app = projects.load(workflow("return 1111", OTHER))
    define(app.Other)
    path = Path(app.__file__)
    path.write_text(edited(path.read_text()))
    assert define(app.W).fingerprint == expected
    assert define(importlib.reload(app).W).fingerprint != expected


def test_definition_is_cached_without_keeping_its_class_alive(projects):
    app = projects.load(workflow("patched('a')") + "class Sub(W): pass")
    assert define(app.W) is define(app.W)
    assert define(app.Sub).name == "Sub"
    gone = weakref.ref(app.W)
    del app
    projects.forget()
    gc.collect()
    assert gone() is None
