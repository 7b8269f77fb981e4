"""The manual's pages, read as Markdown."""

import re
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
EVERY_PAGE = sorted({*MANUAL, *ROOT.glob("*.md")})


def title(page):
    return page.relative_to(ROOT).as_posix()


def _tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text("utf-8"))


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    line: int
    output: str
    """The `text` block that follows it with nothing in between, or else empty."""


def blocks(page):
    return [
        Block(
            token.info,
            token.content,
            token.map[0] + 1,
            after.content if after and after.type == "fence" and after.info == "text" else "",
        )
        for token, after in pairwise([*_tokens(page), None])
        if token.type == "fence"
    ]


def links(page):
    return [
        child.attrs.get("href") or child.attrs["src"]
        for token in _tokens(page)
        for child in token.children or ()
        if child.type in ("link_open", "image")
    ]


def anchors(page):
    """As GitHub makes them from the headings."""
    return {
        re.sub(r"[^\w -]", "", text.content.lower()).replace(" ", "-")
        for opening, text in pairwise(_tokens(page))
        if opening.type == "heading_open"
    }


def table(name, *head):
    """The rows, without backticks, of the page's one table whose header begins with these cells."""
    tables = []
    for token, after in pairwise(_tokens(ROOT / name)):
        if token.type == "table_open":
            tables.append([])
        elif token.type == "tr_open":
            tables[-1].append([])
        elif token.type in ("th_open", "td_open"):
            tables[-1][-1].append(after.content.replace("`", ""))
    [rows] = [rows for header, *rows in tables if tuple(header[: len(head)]) == head]
    return rows
