"""One run: where it stands, and a page of its history."""

import asyncio
from typing import Final

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from driftway.client import HistoryEvent
from driftway.client.timeline import timeline
from driftway.console import forms, history
from driftway.console.drawing import timeline_of
from driftway.console.finding import find
from driftway.console.history import EVENT_TYPES, LAST, place_of
from driftway.console.pages.actions import confirmation
from driftway.console.run_summary import SHOWN, glance
from driftway.console.site import Site
from driftway.model.errors import UsageError
from driftway.model.ids import run_id_of
from driftway.store.reads.history_pages import HistoryReader

PAGE_SIZE: Final = 100

_FAMILIES = ("Activity", "Child", "Timer", "Update", "Workflow")
_KINDS = {kind.lower(): kind for kind in (*_FAMILIES, *EVENT_TYPES)}


async def show(site: Site, request: Request) -> Response:
    query, database = request.query_params, await site.database()
    row, last = await find(database, request.path_params["id"], query)
    kind = forms.text(query, "events") or ""
    if kind and not (kind := _KINDS.get(kind.lower(), "")):
        raise UsageError(
            f"There is no such type of event. Use one of: {', '.join(_KINDS.values())}."
        )
    since, until = forms.text(query, "from"), forms.text(query, "until")
    start, reader = place_of(since or until or str(LAST)), HistoryReader(database, row)

    async def read(type: str) -> tuple[history.Window, dict[int, HistoryEvent]]:
        page = await history.window(reader, start, PAGE_SIZE, backwards=not since, type=type)
        return page, await history.earlier_openings(reader, page.events)

    # The drawing needs both ends of each step, so it is never filtered.
    seen, (drawn, drawn_earlier) = await asyncio.gather(
        glance(reader, site.client.settings.compatibility), read("")
    )
    page, earlier = await read(kind) if kind else (drawn, drawn_earlier)
    names = {step: getattr(item.event, "name", "") for step, item in earlier.items()}
    entries = timeline((placed.item for placed in page.events), names)
    return site.render(
        "run.html",
        run=seen.description,
        seen=seen,
        shown=SHOWN,
        row=row,
        last_generation=last.generation,
        run_id_of=run_id_of,
        pinned=forms.text(query, "run"),
        page=page,
        events=list(zip(page.events, entries, strict=True)),
        timeline=timeline_of(drawn, drawn_earlier, seen.description),
        kind=kind,
        families=_FAMILIES,
        event_types=EVENT_TYPES,
        done=confirmation(request),
    )


async def show_event(site: Site, request: Request) -> Response:
    """One event whole, as it is stored."""
    query, database = request.query_params, await site.database()
    row, _ = await find(database, query.get("id", ""), query)
    place = place_of(query.get("at", ""))
    page = await history.window(HistoryReader(database, row), place, 1, backwards=False)
    if not page.events or page.events[0].place != place:
        raise HTTPException(404, f"The run has no event at {place}.")
    return Response(bytes(page.events[0].json), media_type="application/json")
