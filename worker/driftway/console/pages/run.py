"""The page of one run: its state, its stream, and one page of its history."""

import asyncio
from typing import Final, get_args

from msgspec import UNSET, Raw, Struct
from msgspec.json import encode
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from driftway.api.event_stream import EventStream
from driftway.client import EventPosition, HistoryPage, RunSnapshot
from driftway.client.run import stream_pages
from driftway.client.views import TimelineEntry
from driftway.console import forms
from driftway.console.drawing import timeline_of, unfinished_children
from driftway.console.pages.actions import confirmation
from driftway.console.recent_stacks import StackResult
from driftway.console.rendering import payload
from driftway.console.site import Site
from driftway.model.blob_references import placeholders_in
from driftway.model.errors import UsageError
from driftway.model.events import TASK_FINGERPRINT, Event
from driftway.model.payloads.notes import without_notes
from driftway.model.status import OPEN

PAGE_SIZE: Final = 100

_STREAM_ITEMS_SHOWN = 1000
_ITEMS_SHOWN = 25
"""The most activities, timers, children and messages to show, of each."""
_VERSION_MARKERS_SHOWN = 300
_STACK_TURNS = 2000
"""A longer history takes a worker some time to replay, so its stack is fetched only on request."""
_EVENT_TYPES = tuple(sorted(kind.__name__ for kind in get_args(Event)))
_FAMILIES = ("Activity", "Child", "Timer", "Update", "Workflow")
_KINDS = {kind.lower(): kind for kind in (*_FAMILIES, *_EVENT_TYPES)}


def _parse_position(text: str) -> EventPosition:
    turn, _, event = text.partition(".")
    try:
        position = EventPosition(int(turn), int(event or 0))
    except ValueError:
        position = None
    if position is None or position.turn < 1:
        raise UsageError(f"{text!r:.60} is not a position in history. Give a turn, from 1.")
    return position


async def _version_markers(snapshot: RunSnapshot) -> list[TimelineEntry]:
    if not (count := min(len(snapshot.summary.versions), _VERSION_MARKERS_SHOWN)):
        return []
    page = await snapshot.history_page(limit=count, backwards=False, type="VersionMarkerRecorded")
    return page.timeline()


async def _stack(site: Site, snapshot: RunSnapshot, requested: bool) -> StackResult | None:
    run = snapshot.summary
    has_code = run.status in OPEN and run.workflow_definition_fingerprint != TASK_FINGERPRINT
    if not has_code or (snapshot.turns > _STACK_TURNS and not requested):
        return None
    return await site.stacks.read(snapshot.handle, (run.run_id, run.status, snapshot.turns))


async def _child_statuses(snapshot: RunSnapshot, page: HistoryPage) -> dict[int, str]:
    """Look up the children that a closed run left open. Its history cannot tell how they ended."""
    if snapshot.summary.status in OPEN or not (ids := unfinished_children(page)):
        return {}
    found = {child.id: child.status for child in await snapshot.children(ids=list(ids.values()))}
    return {step: found[id] for step, id in ids.items() if id in found}


async def show(site: Site, request: Request) -> Response:
    query = request.query_params
    run_id = forms.text(query, "run")
    snapshot = await site.client.admin.snapshot(request.path_params["id"], run_id)
    kind = forms.text(query, "events") or ""
    if kind and not (kind := _KINDS.get(kind.lower(), "")):
        raise UsageError(
            f"There is no such type of event. Use one of: {', '.join(_KINDS.values())}."
        )
    since, until = forms.text(query, "from"), forms.text(query, "until")
    start = _parse_position(text) if (text := since or until) else None
    skipped = forms.integer(query, "children") or 0
    # The drawing needs both ends of each step, so its events are never filtered by type.
    run, unfiltered, version_markers, children, child_counts, stack = await asyncio.gather(
        snapshot.describe(limit=_ITEMS_SHOWN, timeline=False, raw_payloads=True),
        snapshot.history_page(start, limit=PAGE_SIZE, backwards=not since),
        _version_markers(snapshot),
        snapshot.children(limit=_ITEMS_SHOWN, offset=skipped),
        snapshot.child_counts(),
        _stack(site, snapshot, requested="stack" in query),
    )
    page = unfiltered
    if kind:
        page = await snapshot.history_page(start, limit=PAGE_SIZE, backwards=not since, type=kind)
    return site.render(
        "run.html",
        run=run,
        snapshot=snapshot,
        repairable=run.status == "blocked"
        or any(activity.state == "set aside" for activity in run.pending_activities),
        version_markers=version_markers,
        children=children,
        child_counts=child_counts,
        skipped=skipped,
        stack=stack,
        is_task=run.workflow_definition_fingerprint == TASK_FINGERPRINT,
        shown=_ITEMS_SHOWN,
        stream_items=_STREAM_ITEMS_SHOWN,
        pinned=run_id,
        page=page,
        events=list(zip(page.events, page.timeline(), strict=True)),
        timeline=timeline_of(unfiltered, run, await _child_statuses(snapshot, unfiltered)),
        kind=kind,
        blobs_in=placeholders_in,
        families=_FAMILIES,
        event_types=_EVENT_TYPES,
        done=confirmation(request),
    )


async def status(site: Site, request: Request) -> tuple[str, str]:
    """Return which run the page shows, and its status."""
    run_id = forms.text(request.query_params, "run")
    run = (await site.client.admin.snapshot(request.path_params["id"], run_id)).summary
    return run.run_id, run.status


async def show_payload(site: Site, request: Request) -> Response:
    """Return the whole JSON of one part of the run's description, such as `failure.details`."""
    query = request.query_params
    snapshot = await site.client.admin.snapshot(query.get("id", ""), forms.text(query, "run"))
    part: object = await snapshot.describe(limit=_ITEMS_SHOWN, timeline=False, raw_payloads=True)
    for name in query.get("at", "").split("."):
        if isinstance(part, Struct) and name in part.__struct_fields__:
            part = getattr(part, name)
        elif isinstance(part, list) and name in map(str, range(len(part))):
            part = part[int(name)]
        else:
            raise HTTPException(404, "The run no longer has that value. Its events may have it.")
    return Response(b"null" if part is UNSET else encode(part), media_type="application/json")


async def show_event(site: Site, request: Request) -> Response:
    """Return the whole stored JSON of one event."""
    query = request.query_params
    snapshot = await site.client.admin.snapshot(query.get("id", ""), forms.text(query, "run"))
    position = _parse_position(query.get("at", ""))
    page = await snapshot.history_page(position, limit=1, backwards=False, step_starts=False)
    if not page.events or page.events[0].position != position:
        raise HTTPException(404, f"The run has no event at {position}.")
    return Response(bytes(page.events[0].json), media_type="application/json")


async def download_blob(site: Site, request: Request) -> Response:
    """Return the JSON of one of the run's large payloads, as a file."""
    query = request.query_params
    snapshot = await site.client.admin.snapshot(query.get("id", ""), forms.text(query, "run"))
    data = await snapshot.handle.blob_json(query.get("blob", ""))
    headers = {"content-disposition": 'attachment; filename="payload.json"'}
    return Response(data, media_type="application/json", headers=headers)


async def show_stream(site: Site, request: Request) -> Response:
    """Send the stream's latest items, and then new ones, as server-sent events."""

    def shown(value: Raw) -> str:
        return payload(without_notes(value))

    query = request.query_params
    snapshot = await site.client.admin.snapshot(query.get("id", ""), forms.text(query, "run"))
    after = request.headers.get("last-event-id") or query.get("after")
    pages = stream_pages(snapshot.handle, shown, after, True, last=_STREAM_ITEMS_SHOWN, redact=True)
    return await EventStream.open(pages, site.wait_for_stop)
