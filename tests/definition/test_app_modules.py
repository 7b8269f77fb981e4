"""An app may be several modules, a package, or a module that only imports others."""

import sys

import pytest

from driftway.definition import AppImportError, load_app


def flow(name):
    return (
        "from driftway.workflow import Workflow\n"
        f"class {name}(Workflow):\n    async def handle(self) -> int:\n        return 1\n"
    )


FILES = {
    "acme/__init__.py": "",
    "acme/flows.py": flow("Invoice"),
    "acme/deep/refunds.py": flow("Refund"),
    "acme/views.py": "from rival.flows import Ship\nimport rival.old\n",
    "acme/__main__.py": "raise SystemExit",
    "acme/tests/fakes.py": flow("Invoice"),
    "acme/test_flows.py": flow("Fake"),
    "rival/__init__.py": "",
    "rival/flows.py": flow("Ship"),
    "rival/old.py": flow("Old"),
    "bundle/__init__.py": "from . import flows\nimport rival.old\n",
    "bundle/flows.py": flow("Bundled"),
    "curated/__init__.py": flow("Chosen"),
    "curated/draft.py": "raise ValueError('not ready')",
    "broken/bad.py": "1 / 0",
    "imports_only.py": "import os, acme.flows, acme.views, bundle\nfrom rival import flows\n",
    "has_its_own.py": "import rival.flows\n" + flow("Own"),
    "a, b/spaced.py": flow("Spaced"),
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    tops = {name.partition("/")[0].removesuffix(".py") for name in FILES}
    for name in [name for name in sys.modules if name.partition(".")[0] in tops]:
        del sys.modules[name]


@pytest.mark.parametrize(
    ("spec", "served"),
    [
        ("acme.flows, rival/flows.py,", {"Invoice", "Ship"}),
        ("acme", {"Invoice", "Refund"}),
        ("acme/,acme.flows,rival.old", {"Invoice", "Refund", "Old"}),
        ("imports_only", {"Invoice", "Ship", "Bundled"}),
        ("has_its_own", {"Own"}),
        ("curated", {"Chosen"}),
        ("a, b/spaced.py", {"Spaced"}),
    ],
)
def test_an_app_serves_what_it_names_and_no_more(spec, served):
    assert set(load_app(spec).workflows) == served


def test_a_fingerprint_does_not_depend_on_how_the_app_is_named():
    specs = ("acme.flows", "acme", "imports_only", "rival,acme")
    assert len({load_app(spec).workflows["Invoice"].fingerprint for spec in specs}) == 1


def test_a_module_of_a_package_that_does_not_import_is_named():
    with pytest.raises(AppImportError, match=r"broken\.bad could not be imported: ZeroDivision"):
        load_app("broken")
