"""OpenTelemetry spans for client calls, activities and runs."""

from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from typing import TypeVar

from driftway.client import Run
from driftway.model.errors import UsageError
from driftway.model.interceptors import ActivityCall, ClientCall, ClosedRun, Interceptor

try:
    from opentelemetry import context, propagate, trace
except ModuleNotFoundError as error:
    raise UsageError("Tracing needs opentelemetry-api. Install driftway[tracing].") from error

T = TypeVar("T")

_WORKFLOW_ID = "driftway.workflow_id"


class Tracing(Interceptor):
    """An interceptor that records OpenTelemetry spans. Give it to both clients and workers.

    By default it uses the global tracer provider. Spans hold names, ids and error classes, but
    never a payload or an error message.

    ```python
    client = Client(interceptors=[Tracing()])
    ```
    """

    def __init__(self, provider: trace.TracerProvider | None = None) -> None:
        self._tracer = trace.get_tracer("driftway", tracer_provider=provider)

    async def client_call(self, call: ClientCall, proceed: Callable[[], Awaitable[T]]) -> T:
        kind = (
            trace.SpanKind.CLIENT if call.kind in ("update", "query") else trace.SpanKind.PRODUCER
        )
        name = f"{call.kind} {call.name}".rstrip()
        with self._span(name, kind, {_WORKFLOW_ID: call.workflow_id}) as span:
            propagate.inject(call.headers)
            result = await proceed()
            if isinstance(result, Run):
                span.set_attribute(_WORKFLOW_ID, result.id)
            return result

    async def activity(self, call: ActivityCall, proceed: Callable[[], Awaitable[T]]) -> T:
        attributes = {_WORKFLOW_ID: call.workflow_id, "driftway.attempt": call.attempt}
        token = context.attach(_context_of(call.headers))
        try:
            with self._span(f"activity {call.name}", trace.SpanKind.CONSUMER, attributes):
                return await proceed()
        finally:
            context.detach(token)

    def run_closed(self, run: ClosedRun) -> None:
        # No single process sees a run from start to end, so its span is created when it closes.
        attributes = {
            _WORKFLOW_ID: run.workflow_id,
            "driftway.run_id": run.run_id,
            "driftway.parent_id": run.parent_id,
            "driftway.status": run.status,
        }
        span = self._tracer.start_span(
            f"run {run.type}",
            _context_of(run.headers),
            trace.SpanKind.CONSUMER,
            _without_none(attributes),
            start_time=_nanoseconds(run.started_at),
        )
        if run.status == "failed":
            span.set_status(trace.StatusCode.ERROR)
        span.end(_nanoseconds(run.closed_at))

    @contextmanager
    def _span(
        self, name: str, kind: trace.SpanKind, attributes: Mapping[str, str | int | None]
    ) -> Iterator[trace.Span]:
        with self._tracer.start_as_current_span(
            name,
            kind=kind,
            attributes=_without_none(attributes),
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield span
            except Exception as error:
                span.set_attribute("error.type", type(error).__name__)
                span.set_status(trace.StatusCode.ERROR)
                raise


def _context_of(headers: Mapping[str, str]) -> context.Context:
    """Extract into an empty context, so that no run joins a span that was open at worker start."""
    return propagate.extract(headers, context.Context())


def _without_none(attributes: Mapping[str, str | int | None]) -> dict[str, str | int]:
    return {name: value for name, value in attributes.items() if value is not None}


def _nanoseconds(moment: datetime) -> int:
    return round(moment.timestamp() * 1e6) * 1000
