"""The capability that makes an agent durable."""

from collections.abc import AsyncIterable, Callable, Mapping, Sequence
from datetime import datetime
from typing import Any, ClassVar, cast

from pydantic_ai import (
    AgentRunError,
    AgentRunResult,
    AgentStreamEvent,
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    UserError,
)
from pydantic_ai._enqueue import UnitSideEffects
from pydantic_ai.agent import AbstractAgent, EventStreamHandler
from pydantic_ai.capabilities import ModelFallback, WrapRunHandler
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    DurableRunContext,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.durable_exec._toolset import load_failed_unit_side_effects
from pydantic_ai.durable_exec._utils import disable_threads, has_retry_on_model_errors
from pydantic_ai.models import Model, ModelResolutionContext
from pydantic_ai.tools import AgentDepsT

from driftway.definition.live_objects import register_holder
from driftway.extras.pydantic_ai import determinism, errors, streaming, waits
from driftway.extras.pydantic_ai.backend import ActivityOptions, Backend
from driftway.extras.pydantic_ai.transports import Transports
from driftway.model.failures import register_failure
from driftway.model.names import Duration, check_timeout
from driftway.workflow import Activity, Retry, now, sleep, uuid4
from driftway.workflow.activities import Options
from driftway.workflow.runtime import current, running

_MODEL_OPTIONS: Options = {
    "retry": Retry(max_attempts=10, initial_delay=1, max_delay=60, jitter=0.25),
    "timeout": 30 * 60,
}


def _unstorable(error: Exception) -> Exception:
    return UserError(f"The result cannot be stored as JSON: {error}. Return plain data or a model.")


class Durability(BaseDurabilityCapability[AgentDepsT]):
    """A capability that runs an agent's model requests and tool calls as activities.

    Outside a workflow it does nothing. With `stream`, tokens and the agent's other events go to
    the run's stream. `model_options` and `tool_options` are options of `@activity`, and
    `options_by_tool` changes them for the tools that it names. A call that has no decision after
    `approval_timeout` is denied. The other arguments are pydantic-ai's.

    ```python
    agent = Agent("openai:gpt-5", name="support", capabilities=[Durability()])
    ```
    """

    engine_spec: ClassVar = DurabilityEngineSpec(
        engine_name="Driftway",
        durable_unit_noun="activity",
        durable_unit_plural="activities",
        durable_container_noun="workflow",
        codec=JSON_CODEC,
        serialization_failure=_unstorable,
        # An activity may run in another process, so it opens a toolset for itself.
        toolset_lifecycles={
            "function": "enter-outside-durable",
            "mcp": "enter-outside-durable",
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        accepts_cancellation_token=True,
        thread_wakeable_loop=False,
        _records_unit_failures=True,
    )
    _records_wrapper_toolset_leaves = True

    def __init__(
        self,
        *,
        stream: bool = True,
        model_options: Options | None = None,
        tool_options: Options | None = None,
        options_by_tool: Mapping[str, Options] | None = None,
        approval_timeout: Duration | None = None,
        name: str | None = None,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        run_context_type: type[DurableRunContext[Any]] = DurableRunContext,
    ) -> None:
        super().__init__(models=models, event_stream_handler=event_stream_handler, name=name)
        self._options = ActivityOptions(
            _MODEL_OPTIONS | (model_options or {}), tool_options or {}, options_by_tool or {}
        )
        for tool, options in self._options.by_tool.items():
            Activity(print, tool, options)  # A bad option fails now, not in the tool's first call.
        self._approval_timeout = check_timeout(approval_timeout, "approval_timeout")
        self._stream = stream
        self._context_type = run_context_type

    # Binding to an agent. The library calls these on a copy, as the agent is built.

    def _check_bindable(self) -> None:
        if self.in_durable_context:
            raise UserError(
                "An agent with Durability() cannot be built in workflow code, because workers "
                "must know its activities when they start. Build it at the top of a module."
            )

    def _bind_to_agent(self, agent: AbstractAgent[AgentDepsT, Any]) -> None:
        self._backend = Backend(
            agent,
            self.name,
            self._options,
            Transports(agent, self.engine_spec, self._context_type),
            _retries_models_itself(agent),
        )
        if self._event_stream_handler is not None:
            self._bound_event_operation = self._bind_event_operation(self._backend)
        super()._bind_to_agent(agent)

    def get_durable_operation_backend(self) -> Backend:
        return self._backend

    # The run's ids, clock and timers.

    @property
    def in_durable_context(self) -> bool:
        return running() is not None

    def get_default_run_id(self) -> str | None:
        return str(uuid4()) if self.in_durable_context else None

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    def get_run_clock(self) -> Callable[[], datetime] | None:
        return now if self.in_durable_context else None

    async def _replay_stable_token(self, ctx: RunContext[AgentDepsT]) -> str | None:
        return uuid4().hex if self.in_durable_context else None

    async def durable_sleep(self, seconds: float) -> None:
        await sleep(max(seconds, 0))

    # The agent run.

    async def resolve_model_id(
        self, ctx: ModelResolutionContext[AgentDepsT], *, model_id: str
    ) -> Model | None:
        found = await super().resolve_model_id(ctx, model_id=model_id)
        if found is None and self.in_durable_context:
            return determinism.model_for_workflow(model_id)
        return found

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await handler()
        runtime = current("Agent.run")
        with disable_threads(), replay_scope(is_replaying=lambda: not runtime.live):
            return await super().wrap_run(ctx, handler=handler)

    def _failed_unit_side_effects(self, error: Exception) -> UnitSideEffects | None:
        stored = errors.side_effects_of(error)
        return None if stored is None else load_failed_unit_side_effects(stored)

    def external_event_waiter(self) -> waits.Waiter:
        return waits.Waiter()

    async def handle_deferred_tool_calls(
        self, ctx: RunContext[AgentDepsT], *, requests: DeferredToolRequests
    ) -> DeferredToolResults | None:
        if not self.in_durable_context:
            return None
        return await waits.decisions_on(ctx, requests, self._approval_timeout)

    # Streaming.

    @property
    def has_wrap_run_event_stream(self) -> bool:
        return super().has_wrap_run_event_stream or (self._stream and self.in_durable_context)

    def _model_stream_event_handler(self) -> EventStreamHandler[AgentDepsT] | None:
        own = super()._model_stream_event_handler()
        return streaming.emitting_handler(own) if self._stream else own

    def wrap_run_event_stream(
        self, ctx: RunContext[AgentDepsT], *, stream: AsyncIterable[AgentStreamEvent]
    ) -> AsyncIterable[AgentStreamEvent]:
        events = super().wrap_run_event_stream(ctx, stream=stream)
        emits = self._stream and self.in_durable_context
        return streaming.emitted_by_workflow(events) if emits else events


def _retries_models_itself(agent: AbstractAgent[Any, Any]) -> bool:
    """Whether the agent must see a model's error at once, to retry or to try another model."""
    capabilities: list[object] = []
    agent.root_capability.apply(capabilities.append)
    falls_back = any(isinstance(each, ModelFallback) for each in capabilities)
    return falls_back or has_retry_on_model_errors(agent.root_capability)


def _activities_of(agent: AbstractAgent[Any, Any]) -> Sequence[Activity[..., Any]]:
    durability = Durability.from_agent(agent)
    found = durability.get_durable_operation_backend().registrations() if durability else ()
    return cast("Sequence[Activity[..., Any]]", found)


register_holder(AbstractAgent, _activities_of)  # type: ignore[type-abstract]
# A refused request or a spent budget is an outcome, and no deploy would unblock the run.
register_failure(AgentRunError)
determinism.install()
