"""Option types, result checks and table formatting that the benchmark commands share."""

import argparse
import math
from collections.abc import Sequence

import asyncpg

DURABILITY = ("fsync", "synchronous_commit", "full_page_writes")


def positive(text: str) -> float:
    if not 0 < (value := float(text)) < math.inf:
        raise argparse.ArgumentTypeError(f"give a number above 0, not {text}")
    return value


def scaled(size: int, scale: float) -> int:
    return max(1, round(size * scale))


def expect(found: object, expected: object) -> None:
    if found != expected:
        raise AssertionError(f"The result is {found!r:.200}, not {expected!r:.200}.")


def describe_error(error: BaseException) -> str:
    """Describe an error in one line, for a report."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return " ".join(f"{type(error).__name__}: {error}".split()).removesuffix(":")[:300]


async def require_durability(url: str) -> None:
    connection = await asyncpg.connect(url)
    for setting in DURABILITY:
        if (value := await connection.fetchval("SELECT current_setting($1)", setting)) != "on":
            raise SystemExit(f"Postgres has {setting}={value}, so no figure would mean anything.")
    await connection.close()


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Return a Markdown table, padded so that it also reads well in a terminal."""
    widths = [max(map(len, column)) for column in zip(head, *rows, strict=True)]
    lines = [head, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)
