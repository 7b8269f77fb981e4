"""Collecting an app, and loading one by name."""

import ast
import time

import pytest

from driftway.definition import App, AppImportError, define, load_app
from driftway.model.errors import DefinitionError, UsageError
from tests.definition.samples import workflow

CHARGE = "@activity\nasync def charge(): pass\n"
SIMPLE = workflow("await charge()", CHARGE)


def test_module_gives_what_it_holds_and_what_its_workflows_name(projects):
    module = projects.load(
        {
            "app.py": workflow(
                "await tasks.charge.options(queue='q')(); await child(kids.Kid); STEPS",
                "import kids, tasks\nfrom tasks import imported\nSTEPS = [tasks.listed]\n"
                "class Base(Workflow): pass\nquick = imported.options(timeout=1)",
            ),
            "tasks.py": "".join(
                CHARGE.replace("charge", name)
                for name in ("charge", "imported", "listed", "lazy", "unused")
            ),
            "kids.py": "class Kid(Workflow):\n  async def handle(self): import tasks; tasks.lazy()",
        }
    )
    app = App.of(module, module.W)
    assert set(app.workflows) == {"W", "Kid"}
    assert app.workflows["W"] is define(module.W)
    assert set(app.activities) == {"charge", "imported", "listed", "lazy"}
    assert app.activities["imported"] is module.imported


def test_base_workflow_is_not_served_for_being_a_base(projects):
    module = projects.load(
        SIMPLE + "class Sub(W): pass\nclass Next(W, name='W'):\n"
        "  async def handle(self): await W.handle(self)"
    )
    assert set(App.of(module.Sub).workflows) == {"Sub"}
    assert App.of(module.Next).workflows["W"].cls is module.Next


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (SIMPLE + "class V(W, name='W'): pass", r"Two workflows are named 'W': app.W .* app.V"),
        (CHARGE + "@activity(name='charge')\ndef b(): pass", r"'charge'.*app.py:2.*app.py:4"),
        ("class Base(Workflow): pass", "nothing to serve in app"),
        ("@activity\ndef a(x: 'Missing'): pass", "Missing"),
    ],
)
def test_app_that_cannot_be_served_is_refused(projects, text, says):
    with pytest.raises(DefinitionError, match=says):
        App.of(projects.load(text))


@pytest.mark.parametrize("collect", [App.of, define])
def test_plain_function_is_refused(collect):
    with pytest.raises(DefinitionError, match=r"workflow .*handle\(\)"):
        collect(workflow)


def test_digest_follows_every_edit_but_not_the_folder(projects):
    def digest(settings):
        files = {"app.py": "import settings\n" + SIMPLE, "settings.py": settings}
        return App.of(projects.load(files)).digest

    assert digest("A = 1") == digest("A = 1") != digest("A = 1  # why")


def test_hundreds_of_workflows_load_fast_and_each_file_is_parsed_once(projects, monkeypatch):
    helpers = "".join(f"def h{n}(x): return h{(n + 1) % 100}([x, {n}])\n" for n in range(100))
    flows = "".join(
        workflow(f"patched('p{n}'); lib.h{n % 100}(1)").replace("W(", f"W{n}(") for n in range(300)
    )
    module = projects.load({"app.py": "import lib\n" + flows, "lib.py": helpers})
    parsed, parse = [], ast.parse
    monkeypatch.setattr(
        ast, "parse", lambda *args, **kw: parsed.extend(args[1:2]) or parse(*args, **kw)
    )
    started = time.process_time()
    assert len(App.of(module).workflows) == 300
    assert time.process_time() - started < 5
    assert sorted(name.rpartition("/")[2] for name in parsed) == ["app.py", "lib.py"]


@pytest.mark.parametrize(
    "spec",
    ["pkg.app", " pkg.app\n", "pkg/app.py", "./pkg/app.py", "pkg/app", "pkg/", "{here}/pkg/app.py"],
)
def test_app_is_named_as_a_module_or_a_path(projects, spec):
    here = projects.write({"pkg/__init__.py": "from .app import W", "pkg/app.py": SIMPLE})
    assert load_app(spec.format(here=here)).workflows["W"].cls.__module__ == "pkg.app"


@pytest.mark.parametrize("spec", ["worker", "worker.py"])
def test_users_own_worker_py_loads(projects, spec):
    projects.write({"worker.py": SIMPLE})
    assert set(load_app(spec).activities) == {"charge"}


def test_path_outside_the_current_folder_keeps_its_package(projects, monkeypatch):
    here = projects.write({"pkg/__init__.py": "", "pkg/app.py": SIMPLE, "other/x.py": ""})
    monkeypatch.chdir(here / "other")
    assert load_app("../pkg/app.py").workflows["W"].cls.__module__ == "pkg.app"


@pytest.mark.parametrize(
    ("spec", "says"),
    [
        ("absent", "no module 'absent'"),
        ("absent.deeper", "no module 'absent.deeper'"),
        ("app.W", "no module 'app.W'"),
        ("absent.py", "no file absent.py"),
        ("/", "cannot be imported"),
        ("", "not a module name"),
        (".app", "not a module name"),
        ("app:W", "not a module name"),
        ("asyncio.py", "name is taken"),
    ],
)
def test_app_that_is_not_there_is_one_line(projects, spec, says):
    projects.write({"app.py": SIMPLE, "asyncio.py": SIMPLE})
    with pytest.raises(UsageError, match=says) as refusal:
        load_app(spec)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "says"),
    [
        ("1 / 0", "ZeroDivisionError"),
        ("import not_installed_anywhere", "No module named 'not_installed_anywhere'"),
        ("def broken(:", "SyntaxError"),
        ("raise SystemExit(3)", "SystemExit: 3"),
        ("activity('name')", "@activity goes on a function"),
        ("try: activity('name')\nexcept Exception as e: raise KeyError from e", "KeyError"),
    ],
)
def test_error_in_the_users_module_keeps_only_their_frames(projects, text, says):
    projects.write({"app.py": "import inner", "inner.py": text})
    with pytest.raises(AppImportError, match=says) as failure:
        load_app("app")
    shown = failure.value.user_traceback
    files = {
        line.split('"')[1].rpartition("/")[2] for line in shown.splitlines() if 'File "' in line
    }
    assert files == {"app.py", "inner.py"}
    assert says in shown
