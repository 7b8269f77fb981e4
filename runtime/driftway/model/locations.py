"""`file:line`, as errors and change points show it."""

from pathlib import Path


def place(filename: str, line: int | None) -> str:
    """A location that is short inside the current folder, and whole outside it."""
    path, here = Path(filename), Path.cwd()
    return f"{path.relative_to(here) if path.is_relative_to(here) else path}:{line}"
