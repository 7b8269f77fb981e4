"""MkDocs hooks that add the pages which have no file under docs/.

The manual is written to be read in the repository, so it links to the README, to examples and to
source files. These hooks give each such target a page on the site, and point the links at it.
"""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parents[1]
ROOT_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def on_files(files: Files, config: MkDocsConfig) -> Files:
    pages = {page: (ROOT / path).read_text("utf-8") for path, page in ROOT_PAGES.items()}
    written = {file.src_uri: file.content_string for file in files.documentation_pages()} | pages
    for page, markdown in written.items():
        for link in RELATIVE_LINK.findall(markdown):
            path = linked_path(page, link)
            if site_path(path).startswith("source/"):
                pages[site_path(path)] = source_page(path)
    for page in nav_pages(config.nav):
        if page.startswith("api/"):
            module = Path(page).stem
            pages[page] = f"# {module}\n\n::: {module}\n"
    for page, markdown in pages.items():
        files.append(File.generated(config, page, content=markdown))
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    uri = page.file.src_uri
    if uri.startswith("source/"):
        return markdown
    return RELATIVE_LINK.sub(lambda link: site_path(linked_path(uri, link[0])), markdown)


def nav_pages(nav: object) -> Iterator[str]:
    match nav:
        case str():
            yield nav
        case dict():
            yield from nav_pages(list(nav.values()))
        case list():
            for entry in nav:
                yield from nav_pages(entry)


def linked_path(page: str, link: str) -> str:
    """Return the target of a page's link, as a path from the repository's root."""
    return posixpath.normpath(link if page in ROOT_PAGES.values() else f"docs/{link}")


def site_path(path: str) -> str:
    """Return the site's file for a path in the repository."""
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return ROOT_PAGES.get(path, f"source/{path}.md")


def source_page(path: str) -> str:
    """Return a page that shows a file's text or lists a folder, and that search leaves out."""
    target = ROOT / path
    if target.is_dir():
        files = [file for file in target.rglob("*") if file.is_file() and file.suffix != ".pyc"]
        text = "\n".join(sorted(file.relative_to(target).as_posix() for file in files))
    else:
        text = target.read_text("utf-8")
    language = target.suffix.removeprefix(".") or "text"
    return f"---\nsearch:\n  exclude: true\n---\n# `{path}`\n\n`````{language}\n{text}\n`````\n"
