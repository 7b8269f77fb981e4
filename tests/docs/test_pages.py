import importlib
import re
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.manual import EVERY_PAGE, MANUAL, ROOT, anchors, blocks, links, title


@pytest.mark.parametrize("page", EVERY_PAGE, ids=title)
def test_relative_links_lead_to_a_file_and_a_heading(page):
    def resolves(link):
        target = page.parent / unquote(link.path) if link.path else page
        return target.exists() and (not link.fragment or link.fragment in anchors(target))

    relative = [link for link in map(urlsplit, links(page)) if not link.scheme]
    assert [link.geturl() for link in relative if not resolves(link)] == []


def test_the_readme_leads_to_every_page():
    assert {title(page) for page in MANUAL[1:]} - set(links(ROOT / "README.md")) == set()


def test_the_readmes_first_commands_are_the_demo_and_the_tests():
    shell = [block for block in blocks(ROOT / "README.md") if block.language in ("sh", "console")]
    commands = re.findall(r"^\S+", "".join(block.text for block in shell), re.MULTILINE)
    assert commands[:2] == ["scripts/demo", "scripts/test"]


@pytest.mark.parametrize("module", ["workflow", "client", "worker", "testing", "release"])
def test_every_public_name_is_mentioned_as_code(module):
    prose = "".join(re.sub(r"(?s)```.*?```", "", page.read_text("utf-8")) for page in MANUAL)
    mentioned = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", prose))))
    assert set(importlib.import_module(f"driftway.{module}").__all__) - mentioned == set()


def test_the_sites_navigation_has_every_page():
    listed = re.findall(r"- (\S+\.md)$", (ROOT / "mkdocs.yml").read_text("utf-8"), re.MULTILINE)
    assert {page.name for page in MANUAL[1:]} - set(listed) == set()
