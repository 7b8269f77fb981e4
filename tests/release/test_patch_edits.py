"""The edits that `dw patches --apply` makes, on source alone."""

import textwrap
from types import SimpleNamespace

import pytest

from driftway.release.patch_edits import edit

DEPRECATE = {"kind": "patched", "next_step": "deprecate_patch"}
REMOVE = {"kind": "deprecate_patch", "next_step": "remove"}
SETTLE = {"kind": "get_version", "next_step": "remove"}
RAISE = {"kind": "get_version", "next_step": "raise_min_supported"}


def edited(source, step):
    lines = source.splitlines()
    [line] = [n for n, text in enumerate(lines, 1) if b'"v"' in text]
    patch = SimpleNamespace(change_id="v", max_supported=2, next_min_supported=2, **step)
    return edit(source, [(line, patch)])


def module(body, imports="from driftway.workflow import *"):
    return f"{imports}\n\ndef f():\n{textwrap.indent(body, '    ')}\n".encode()


@pytest.mark.parametrize(
    ("step", "before", "after"),
    [
        (
            DEPRECATE,
            '# why\nif patched("v"):  # note\n    a( 1 )  # new\n    # end\nelse:\n    b()\nc()',
            '# why\n# note\ndeprecate_patch("v")\na( 1 )  # new\n# end\nc()',
        ),
        (DEPRECATE, 'if patched("v", in_flight=True): a()', 'deprecate_patch("v")\na()'),
        (DEPRECATE, 'if not patched("v"):\n    b()\nc()', 'deprecate_patch("v")\nc()'),
        (
            DEPRECATE,
            'if not patched("v"):\n    b()\nelif x:\n    a()',
            'deprecate_patch("v")\nif x:\n    a()',
        ),
        (
            DEPRECATE,
            'if x:\n    c()\nelif patched("v"):\n    a()\nelse:\n    b()',
            'if x:\n    c()\nelse:\n    deprecate_patch("v")\n    a()',
        ),
        (DEPRECATE, 'if patched("v"):\n    return 1\nreturn 2', 'deprecate_patch("v")\nreturn 1'),
        (DEPRECATE, 'x = 1 if patched("v") else 2  # c', 'deprecate_patch("v")\nx = 1  # c'),
        (DEPRECATE, 'self.new = patched("v")', 'deprecate_patch("v")\nself.new = True'),
        (
            DEPRECATE,
            'if patched("v"):\n    a("""x\n  y""")',
            'deprecate_patch("v")\na("""x\n  y""")',
        ),
        (REMOVE, '# why\ndeprecate_patch("v")  # note\na()', "# why\n# note\na()"),
        (REMOVE, 'if x:\n    deprecate_patch("v")\na()', "if x:\n    pass\na()"),
        (SETTLE, 'if get_version("v", 2, 2) < 2:\n    b()\nelse:\n    a()', "a()"),
        (SETTLE, 'x = get_version("v", 2, 2)', "x = 2"),
        (RAISE, 'x = get_version("v", DEFAULT_VERSION,  2)', 'x = get_version("v", 2,  2)'),
    ],
)
def test_an_edit_keeps_the_new_branch_and_its_comments(step, before, after):
    assert edited(module(before), step) == (module(after), {})


@pytest.mark.parametrize(
    "body",
    [
        'if x and patched("v"):\n    a()',
        'while patched("v"):\n    a()',
        'a(b(), 1 if patched("v") else 2)',
        'x = 1 if y else patched("v")',
        'a(); x = patched("v")',
    ],
)
def test_other_shapes_are_left_for_a_person(body):
    source, refused = edited(module(body), DEPRECATE)
    assert (source, list(refused)) == (module(body), ["v"])


@pytest.mark.parametrize(
    ("before", "call", "after", "new_call"),
    [
        (
            "import Workflow, patched, sleep",
            "patched",
            "import Workflow, deprecate_patch, sleep",
            "",
        ),
        ("import patched as p", "p", "import deprecate_patch", ""),
        ("import deprecate_patch, patched", "patched", "import deprecate_patch", ""),
        (
            "import (\n    activity,  # c\n    now,\n    patched,\n)",
            "patched",
            "import (\n    activity,  # c\n    deprecate_patch,\n    now,\n)",
            "",
        ),
        ("import sleep; import driftway.workflow as w", "w.patched", None, "w."),
    ],
)
def test_the_import_follows_the_edit(before, call, after, new_call):
    source = module(f'if {call}("v"):\n    a()', f"from driftway.workflow {before}")
    body = f'{new_call}deprecate_patch("v")\na()'
    assert edited(source, DEPRECATE)[0] == module(body, f"from driftway.workflow {after or before}")


def test_line_ends_tabs_and_a_bom_are_kept():
    def windows(source):
        return b"\xef\xbb\xbf" + source.replace(b"\n", b"\r\n").replace(b"    ", b"\t")

    source = windows(module('if patched("v"):\n    a("é")'))
    assert edited(source, DEPRECATE)[0] == windows(module('deprecate_patch("v")\na("é")'))
