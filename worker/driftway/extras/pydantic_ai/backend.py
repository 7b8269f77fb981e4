"""Runs each of an agent's operations, such as a model request or a tool call, as an activity."""

import asyncio
import zlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import anyio
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.durable_exec import (
    DurableOperation,
    DurableOperationId,
    JournalOperationNamer,
    OperationConfigRole,
    ParameterTransports,
    RegisteredOperationBackend,
    durable_unit_scope,
)
from pydantic_ai.toolsets.function import FunctionToolsetTool

from driftway.extras.pydantic_ai import errors, waits
from driftway.extras.pydantic_ai.samples import result_annotation
from driftway.extras.pydantic_ai.transports import context_of
from driftway.workflow import Activity, ActivityError, current_activity
from driftway.workflow.activities import Options

Operation = DurableOperation[Any, Any, Any]

_PROMPT_SHOWN = 60


@dataclass(frozen=True)
class ActivityOptions:
    """The options of an agent's activities. Anything but a model request counts as a tool."""

    model: Options
    tool: Options
    by_tool: Mapping[str, Options]

    def base(self, role: OperationConfigRole, *, operation_id: DurableOperationId) -> Options:
        return self.model if role == "model" else self.tool

    def for_tool(
        self,
        role: OperationConfigRole,
        *,
        operation_id: DurableOperationId,
        tool: object | None,
        tool_name: str,
    ) -> Options | Literal[False]:
        if isinstance(tool, FunctionToolsetTool) and tool.is_async:
            metadata = tool.tool_def.metadata or {}
            # Capabilities name each engine on which a tool must stay in workflow code, and they
            # do not know this one. What holds for Temporal's activities holds for these.
            if metadata.get("temporal") is False:
                return False
        return self.by_tool.get(tool_name, {})


@dataclass(frozen=True)
class _Call:
    """What the library calls, in workflow code, to run one operation."""

    operation: Operation
    activity: Activity[..., Any]

    async def __call__(self, params: Any, *, config: Any = None) -> Any:
        waits.note_deferred_calls(params)
        activity = self.activity.options(**config) if config else self.activity
        request = self.operation.parameter_transport.dump(params)
        try:
            result = await _outcome(activity(_label(params), context_of(params).deps, request))
        except ActivityError as failed:
            if error := errors.rebuilt(failed):
                raise error from failed
            raise
        return self.operation.result_codec.load(result)


def _label(params: object) -> str:
    """Say what a call is for. Replay compares this, since any edit of a prompt changes requests."""
    ctx = context_of(params)
    if ctx.tool_call_id is not None:
        return f"{ctx.tool_name} {ctx.tool_call_id}"
    parts = [ctx.prompt] if isinstance(ctx.prompt, str) else ctx.prompt or ()
    prompt = " ".join(part for part in parts if isinstance(part, str))
    if len(prompt) > _PROMPT_SHOWN:
        checksum = zlib.crc32(prompt.encode(errors="replace"))
        prompt = f"{prompt[:_PROMPT_SHOWN]}... {checksum:08x}"
    return f"step {ctx.run_step} of {prompt!r}"


async def _outcome(step: "asyncio.Future[Any]") -> Any:
    """Await a step under anyio's cancel scopes.

    A scope cancels its task again and again until the task wakes, but a cancelled step stays
    pending until its activity has stopped. Awaiting the step directly would spin for ever.
    """
    try:
        await asyncio.wait([step])
    except asyncio.CancelledError:
        step.cancel()
        with anyio.CancelScope(shield=True):
            await asyncio.wait([step])
        with suppress(asyncio.CancelledError, ActivityError):
            step.result()
        raise
    return step.result()


class Backend(RegisteredOperationBackend[Options]):
    """Owns one agent's activities. The library registers its operations as the agent is built."""

    def __init__(
        self,
        agent: AbstractAgent[Any, Any],
        agent_name: str,
        options: ActivityOptions,
        transports: ParameterTransports,
        agent_retries_models: bool,
    ) -> None:
        namer = JournalOperationNamer(agent_name)
        super().__init__(namer=namer, config=options, parameter_transports=transports)
        self._agent = agent
        self._agent_retries_models = agent_retries_models

    def register(
        self, operation: Operation, *, name: str, config: Options
    ) -> tuple[_Call, Sequence[Callable[..., object]]]:
        retries_models = self._agent_retries_models and operation.config_role == "model"

        async def run(call: str, deps: Any, request: Any) -> Any:
            try:
                params = operation.parameter_transport.load(request, runtime=deps)
                with durable_unit_scope():
                    result = await operation.handler(params)
                return operation.result_codec.dump(result)
            except Exception as error:
                raise errors.for_history(error, agent_retries_models=retries_models)  # noqa: B904

        if self._agent.deps_type is not object:
            run.__annotations__["deps"] = self._agent.deps_type
        run.__annotations__["return"] = result_annotation(self._agent, operation.operation_id)
        run.__qualname__ = name
        activity: Activity[..., Any] = Activity(run, name, {**config, "volatile": ["request"]})
        return _Call(operation, activity), [activity]

    def execution_attempt(self) -> int:
        return current_activity().attempt
