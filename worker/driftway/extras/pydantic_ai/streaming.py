"""Sends an agent's events to the run's stream, as the JSON of pydantic-ai's own event classes."""

from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

from pydantic_ai import AgentStreamEvent, RunContext
from pydantic_ai._utils import aclose_if_supported
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.durable_exec import JSON_CODEC
from pydantic_ai.durable_exec._base import MODEL_RESPONSE_STREAM_EVENT_TYPES

from driftway.model.errors import PayloadError
from driftway.model.stream_items import encode_item
from driftway.workflow import current_activity, emit
from driftway.workflow.runtime import current

Events = AsyncIterable[AgentStreamEvent]


def _fitted(event: dict[str, Any]) -> dict[str, Any]:
    """Replace an event that the stream would refuse, such as a huge result, with a notice."""
    try:
        encode_item(event)
    except PayloadError:
        return {"event_kind": "omitted", "omitted_kind": event["event_kind"]}
    return event


def emit_event(event: dict[str, Any]) -> None:
    emit(_fitted(event))


def emitting_handler(own: EventStreamHandler[Any] | None) -> EventStreamHandler[Any]:
    """Return a handler for a model's activity, which emits each event and passes it to `own`."""

    async def emitted(events: Events) -> AsyncIterator[AgentStreamEvent]:
        attempt = current_activity()
        async for event in events:
            await attempt.emit(_fitted(JSON_CODEC.dump(AgentStreamEvent, event)))
            yield event

    async def handle(ctx: RunContext[Any], events: Events) -> None:
        stream = emitted(events)
        if own is not None:
            await own(ctx, stream)
        async for _ in stream:
            pass

    return handle


async def emitted_by_workflow(events: Events) -> AsyncIterator[AgentStreamEvent]:
    """Emit the events that begin in workflow code. The model's have come from its activity."""
    runtime = current("Agent.run")
    try:
        async for event in events:
            if runtime.live and not isinstance(event, MODEL_RESPONSE_STREAM_EVENT_TYPES):
                emit_event(JSON_CODEC.dump(AgentStreamEvent, event))
            yield event
    finally:
        await aclose_if_supported(events)
