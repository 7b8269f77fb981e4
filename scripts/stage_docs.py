"""Copies the manual to build/manual, adding the pages that have no file under docs/.

The manual is written to be read in the repository, so it links to the README, to examples and to
source files. Each such target gets a page on the site, and the links are rewritten to point at it.
"""

import posixpath
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).parents[1]
STAGE = ROOT / "build/manual"
ROOT_PAGES = {
    "README.md": "index.md",
    "CHANGELOG.md": "changelog.md",
    "CONTRIBUTING.md": "contributing.md",
}
RELATIVE_LINK = re.compile(r"(?<=\]\()(?!\w+:)[^)#\s]+")


def main() -> None:
    shutil.rmtree(STAGE, ignore_errors=True)
    shutil.copytree(ROOT / "docs", STAGE)
    for page in [*ROOT_PAGES, *(f"docs/{file.name}" for file in ROOT.glob("docs/*.md"))]:
        stage_page(page)
    for module in re.findall(r"api/(\S+)\.md", (ROOT / "mkdocs.yml").read_text("utf-8")):
        write(f"api/{module}.md", f"# {module}\n\n::: {module}\n")


def stage_page(page: str) -> None:
    def relink(link: re.Match[str]) -> str:
        path = posixpath.normpath(posixpath.join(posixpath.dirname(page), link[0]))
        if site_path(path).startswith("source/"):
            write(site_path(path), source_page(path))
        return site_path(path)

    write(site_path(page), RELATIVE_LINK.sub(relink, (ROOT / page).read_text("utf-8")))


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


def write(path: str, markdown: str) -> None:
    (STAGE / path).parent.mkdir(parents=True, exist_ok=True)
    (STAGE / path).write_text(markdown, "utf-8")


if __name__ == "__main__":
    main()
