"""Formatting a source location as `file:line`, for errors and change points."""

from pathlib import Path


def format_location(filename: str, line: int | None) -> str:
    """Return `file:line`, with a relative path if the file is under the current folder."""
    path, here = Path(filename), Path.cwd()
    return f"{path.relative_to(here) if path.is_relative_to(here) else path}:{line}"
