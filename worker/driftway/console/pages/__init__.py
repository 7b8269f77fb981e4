"""The table of pages. Those with a title form the menu, in this order."""

from typing import Final

from driftway.console.pages import (
    actions,
    batches,
    calls,
    overview,
    rollouts,
    run,
    runs,
    schedules,
    versions,
    workers,
)
from driftway.console.site import Page

PAGES: Final = (
    Page("/", overview.show, "Overview", "M3 12h4l3-8 4 16 3-8h4"),
    Page("/runs", runs.show, "Runs", "M9 6h12M9 12h12M9 18h12M4 6h.5M4 12h.5M4 18h.5"),
    Page(
        "/schedules", schedules.show, "Schedules", "M21 12a9 9 0 1 1-18 0 9 9 0 0 1 18 0M12 7v5l3 2"
    ),
    Page("/versions", versions.show, "Versions", "M7 3v18M7 16c0-5 10-2 10-8V4M14 7l3-3 3 3"),
    Page("/rollouts", rollouts.show, "Rollouts", "M3 9c6-8 12 8 18 0M3 16c6-8 12 8 18 0"),
    Page("/workers", workers.show, "Workers", "M4 4h16v6H4zM4 14h16v6H4zM8 7h.5M8 17h.5"),
    Page("/runs/{id:path}", run.show, state=run.status),
    Page("/schedule", schedules.show_one),
    Page("/actions/batch/{name}", batches.show, methods=("GET", "POST")),
    Page("/stream", run.show_stream),
    Page("/actions/call/{kind}", calls.show, methods=("GET", "POST")),
    Page("/payload", run.show_payload),
    Page("/event", run.show_event),
    Page("/blob", run.download_blob),
    Page("/actions/{name}", actions.show, methods=("GET", "POST")),
)
