"""The files and names that the manual cites exist in the source."""

import ast
import re
import tomllib

import pytest

from tests.docs.manual import EVERY_PAGE, ROOT, table, title

SOURCE = [
    file.as_posix()
    for folder in ("runtime", "routing", "worker", "tests")
    for file in (ROOT / folder).rglob("*")
    if file.suffix in (".py", ".sql")
]


def names_defined_in(file):
    text = file.read_text("utf-8")
    if file.suffix == ".sql":
        return set(re.findall(r"FUNCTION driftway\.(\w+)", text))
    top = [node for node in ast.parse(text).body if hasattr(node, "name")]
    methods = [(node, member) for node in top for member in node.body if hasattr(member, "name")]
    return {node.name for node in top} | {f"{node.name}.{member.name}" for node, member in methods}


def test_each_name_in_the_architecture_is_defined_in_the_file_that_it_links_to():
    page = ROOT / "docs/architecture.md"
    cited = re.findall(r"\[`([\w.]+)`\]\((\S+?\.(?:py|sql))\)", page.read_text("utf-8"))
    assert {"Client.start", "Run.result"} <= {name for name, _ in cited}
    assert [name for name, file in cited if name not in names_defined_in(page.parent / file)] == []


@pytest.mark.parametrize("page", EVERY_PAGE, ids=title)
def test_each_source_path_in_the_prose_exists(page):
    cited = set(re.findall(r"`((?:\w+/)+\w+\.(?:py|sql))`", page.read_text("utf-8")))
    cited.discard("shop/orders.py")  # An example of a user's app.
    assert [path for path in cited if not any(file.endswith(f"/{path}") for file in SOURCE)] == []


def test_the_layout_lists_the_packages_in_the_order_of_their_layers():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))
    contracts = settings["tool"]["importlinter"]["contracts"]
    [layers] = [each["layers"] for each in contracts if each.get("containers") == ["driftway"]]
    assert [row[1] for row in table("CONTRIBUTING.md", "Folder")] == layers
