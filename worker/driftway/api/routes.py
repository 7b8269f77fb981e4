"""The table of routes, from which come routing, permissions, validation and the OpenAPI file."""

from collections.abc import Awaitable, Callable
from typing import Any, Final, get_args, get_type_hints

from driftway.api import actions
from driftway.api import handlers as h
from driftway.api import schemas as s
from driftway.api.tokens import Permission

PREFIX: Final = "/api/v1"

_UNFINISHED = (s.Running, s.PendingUpdate)


class Route:
    """One operation. The names and annotations of its handler's parameters say what it takes.

    `body` is the JSON body, `query` the query string, and `key` and `last_event_id` are headers.
    Each `{name}` in the path is a parameter too. The return annotation lists the answers.
    """

    def __init__(
        self,
        method: str,
        path: str,
        handler: Callable[..., Awaitable[object]],
        permission: Permission,
        status: int = 200,
    ) -> None:
        self.method, self.path, self.handler, self.permission = method, path, handler, permission
        self.segments = path.split("/")[1:]
        self.parameters = {part[1:-1]: n for n, part in enumerate(self.segments) if part[0] == "{"}
        """The position in the path of each of its parameters."""
        hints = get_type_hints(handler)
        self.body: type[s.Input] | None = hints.get("body")
        self.query: type[s.Input] | None = hints.get("query")
        self.takes_key = "key" in hints
        self.resumes = "last_event_id" in hints
        self.statuses: dict[Any, int] = {
            answer: 202 if answer in _UNFINISHED else status
            for answer in get_args(hints["return"]) or (hints["return"],)
        }
        """The status of each class of answer."""

    def matches(self, segments: list[str]) -> bool:
        return len(segments) == len(self.segments) and all(
            own == given or (own[0] == "{" and given)
            for own, given in zip(self.segments, segments, strict=True)
        )


ROUTES: Final = (
    Route("POST", "/runs", h.start_run, Permission.START, 201),
    Route("POST", "/batch/runs", h.start_runs, Permission.START),
    Route("GET", "/runs", h.list_runs, Permission.READ),
    Route("GET", "/runs/{id}", h.describe_run, Permission.READ),
    Route("GET", "/runs/{id}/stack", h.get_stack, Permission.READ),
    Route("GET", "/runs/{id}/blobs/{blob_id}", h.get_blob, Permission.READ),
    Route("GET", "/runs/{id}/result", h.get_result, Permission.READ),
    Route("GET", "/runs/{id}/stream", h.stream_run, Permission.READ),
    Route("POST", "/runs/{id}/signals/{name}", h.signal_run, Permission.MESSAGE, 202),
    Route("POST", "/runs/{id}/signal-with-start", h.signal_with_start, Permission.START, 202),
    Route("POST", "/runs/{id}/updates/{name}", h.update_run, Permission.MESSAGE),
    Route("GET", "/runs/{id}/updates/{update_id}/result", h.get_update_result, Permission.READ),
    Route("POST", "/runs/{id}/queries/{name}", h.query_run, Permission.READ),
    Route("POST", "/runs/{id}/cancel", h.cancel_run, Permission.OPERATE, 202),
    Route("POST", "/runs/{id}/terminate", h.terminate_run, Permission.OPERATE, 204),
    *(
        Route("POST", f"/runs/{{id}}/{name}", actions.on_one_run(name, body), Permission.OPERATE)
        for name, body in actions.ON_ONE_RUN.items()
    ),
    *(
        Route("POST", f"/batch/{name}", actions.by_filter(name, body), Permission.OPERATE)
        for name, body in actions.BY_FILTER.items()
    ),
    # An activity's token is a secret, so it goes in the body. Proxies log paths.
    Route("POST", "/activities/complete", h.complete_activity, Permission.MESSAGE, 204),
    Route("POST", "/activities/fail", h.fail_activity, Permission.MESSAGE, 204),
    Route("POST", "/activities/heartbeat", h.heartbeat_activity, Permission.MESSAGE, 204),
    Route("POST", "/schedules", h.create_schedule, Permission.OPERATE, 201),
    Route("GET", "/schedules", h.list_schedules, Permission.READ),
    Route("GET", "/schedules/{name}", h.describe_schedule, Permission.READ),
    Route("DELETE", "/schedules/{name}", h.delete_schedule, Permission.OPERATE, 204),
    Route("POST", "/schedules/{name}/pause", h.pause_schedule, Permission.OPERATE),
    Route("POST", "/schedules/{name}/resume", h.resume_schedule, Permission.OPERATE),
    Route("POST", "/schedules/{name}/trigger", h.trigger_schedule, Permission.OPERATE, 201),
)
