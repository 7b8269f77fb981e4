"""Where the project ends and the libraries begin."""

import json
import sys

import pytest

from driftway.definition import define
from tests.definition.samples import workflow

SITE = "env/site-packages/"


def fingerprint(projects, own_at, library_at, *, own=1, library=1):
    """`shop` and `common` are one distribution, and `vendor` is another."""
    body = "common.helper(); tools.helper(); vendor.helper()"
    imports = "import common, vendor\nfrom . import tools"
    ours = {
        "shop/__init__.py": "",
        "shop/flows.py": workflow(body, imports, "vendor.Base, Workflow"),
        "shop/tools.py": "def helper(): pass",
        "common.py": f"def helper(): return {own}",
    }
    theirs = {"vendor.py": f"def helper(): return {library}\nclass Base: size = {library}"}
    files = {own_at + name: text for name, text in ours.items()}
    files |= {library_at + name: text for name, text in theirs.items()}
    folder = projects.write(files)
    for name, at, listed in (("shop", own_at, ours), ("vendor", library_at, theirs)):
        editable = at.startswith("editable")
        if at != "checkout/":
            info = folder / (SITE if editable else at) / f"{name}-1.0.dist-info"
            info.mkdir(parents=True)
            (info / "RECORD").write_text("" if editable else "".join(f"{f},,\n" for f in listed))
            origin = {"url": (folder / at).as_uri(), "dir_info": {"editable": editable}}
            (info / "direct_url.json").write_text(json.dumps(origin))
    sys.path[:0] = [str(folder / at) for at in (own_at, library_at, SITE)]
    return define(__import__("shop.flows").flows.W).fingerprint


@pytest.mark.parametrize(
    "layout",
    [
        ("checkout/", SITE),
        (SITE, SITE),
        ("editable/", SITE),
        ("editable/", "editable/libs/vendor/"),
        ("checkout/", "editable/"),
        ("target/", "target/"),
    ],
    ids=" with ".join,
)
def test_own_code_counts_and_libraries_do_not_however_they_are_installed(projects, layout):
    expected = fingerprint(projects, "checkout/", SITE)
    assert fingerprint(projects, *layout) == expected
    assert fingerprint(projects, *layout, library=2) == expected
    assert fingerprint(projects, *layout, own=2) != expected


def test_library_imported_in_a_function_is_left_alone_and_may_be_missing(projects):
    app = workflow("from heavy.parts import run\nrun()")
    missing = projects.define(app).fingerprint
    module = projects.load({"app.py": app, SITE + "heavy/__init__.py": "raise SystemError"})
    sys.path.insert(0, f"{sys.path[0]}/{SITE}")
    assert define(module.W).fingerprint == missing
    assert "heavy" not in sys.modules
