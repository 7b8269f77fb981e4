"""Draw the results as bar charts, for a terminal or as SVG."""

from html import escape
from typing import NamedTuple

from benchmarks.engine_configs import ENGINES
from benchmarks.results import OURS, Row
from benchmarks.support import number

_COLUMNS = 50
_PANEL, _LABEL, _BAR, _LINE, _MARGIN = 440, 110, 250, 20, 16
# The chart has its own background, because a page's theme may differ from the system's.
_STYLE = """
text { font: 12px system-ui, sans-serif; fill: #1f2328 }
.title { font-size: 13px; font-weight: 600 }
.page { fill: #ffffff } .peer { fill: #8c959f } .ours { fill: #0969da }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .page { fill: #0d1117 } .peer { fill: #6e7681 } .ours { fill: #4493f8 }
}
"""


class _Bar(NamedTuple):
    title: str
    ours: bool
    share: float
    """The bar's length, as a fraction of the longest bar's."""
    label: str


def _bars(row: Row) -> list[_Bar]:
    """Return one bar for each engine, the best first."""
    medians = row.medians()
    ranked = sorted(medians.items(), key=lambda pair: pair[1], reverse=row.more_is_better)
    bars = [
        _Bar(ENGINES[name].title, name == OURS, value / max(medians.values()), number(value))
        for name, value in ranked
    ]
    failed = [name for name in row.outcomes if name not in medians]
    return bars + [_Bar(ENGINES[name].title, False, 0, "failed") for name in failed]


def _direction(row: Row) -> str:
    return "more is better" if row.more_is_better else "less is better"


def as_text(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        lines += ["", f"{row.title}, {_direction(row)}"]
        for bar in _bars(row):
            blocks = ("█" if bar.ours else "░") * round(bar.share * _COLUMNS)
            lines.append(f"  {bar.title:15}{blocks} {bar.label}")
    return "\n".join(lines)


def _panel(row: Row, left: int, top: int) -> list[str]:
    shapes = [
        f'<g transform="translate({left} {top})">',
        f'<text class="title" y="13">{escape(row.title)}</text>',
        f'<text y="30" opacity="0.7">{_direction(row).capitalize()}</text>',
    ]
    for line, bar in enumerate(_bars(row), 2):
        y, width = line * _LINE, max(1, round(bar.share * _BAR)) if bar.share else 0
        kind = "ours" if bar.ours else "peer"
        shapes += [
            f'<text y="{y + 11}">{bar.title}</text>',
            f'<rect class="{kind}" x="{_LABEL}" y="{y}" width="{width}" height="14"/>',
            f'<text x="{_LABEL + width + 6}" y="{y + 11}">{bar.label}</text>',
        ]
    return [*shapes, "</g>"]


def as_svg(rows: list[Row]) -> str:
    shapes, top = [], _MARGIN
    for first in range(0, len(rows), 2):
        pair = rows[first : first + 2]
        for column, row in enumerate(pair):
            shapes += _panel(row, _MARGIN + column * _PANEL, top)
        top += (3 + max(len(row.outcomes) for row in pair)) * _LINE
    width = 2 * _MARGIN + min(2, len(rows)) * _PANEL
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{top}"'
            f' viewBox="0 0 {width} {top}" role="img">',
            "<title>Driftway beside other workflow engines</title>",
            f"<style>{_STYLE}</style>",
            '<rect class="page" width="100%" height="100%" rx="6"/>',
            *shapes,
            "</svg>\n",
        ]
    )
