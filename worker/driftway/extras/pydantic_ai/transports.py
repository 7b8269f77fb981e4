"""Turns the parameters of each kind of agent operation into JSON for an activity, and back."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

from pydantic import TypeAdapter
from pydantic_ai import RunContext, ToolDefinition, UserError
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.durable_exec import (
    CapabilityMethodDeclaration,
    CapabilityOperationParams,
    DurabilityEngineSpec,
    DurableRunContext,
    DynamicToolsetCallToolParams,
    EventStreamHandlerParams,
    ModelCancelSuspendedResponseParams,
    ModelCompactMessagesParams,
    ModelRequestParams,
    ParameterTransports,
    ToolsetCallToolParams,
    ToolsetGetToolsParams,
    WorkspaceCall,
    WorkspaceCallParams,
    revalidate_function_call,
)
from pydantic_ai.durable_exec._run_context import restore_tracer
from pydantic_ai.messages import AgentStreamEvent, ModelMessage, ModelResponse
from pydantic_ai.models import ModelRequestContext, ModelRequestParameters
from pydantic_ai.toolsets import AbstractToolset, FunctionToolset
from pydantic_ai.workspaces import WorkspaceRef

Values = dict[str, Any]
Context = RunContext[Any]

_TYPES: Mapping[str, Any] = {
    "messages": list[ModelMessage],
    "model_request_parameters": ModelRequestParameters,
    "response": ModelResponse,
    "event": AgentStreamEvent,
    "tool_def": ToolDefinition | None,
    "call": WorkspaceCall,
    "ref": WorkspaceRef | None,
}
"""The parameters that are rebuilt as their class. The library validates the others itself."""

_CONTEXT_FIELDS = ("ctx", "run_context")


@functools.cache
def _adapter(name: str) -> TypeAdapter[Any]:
    return TypeAdapter(_TYPES.get(name, Any))


def _to_json(name: str, value: object) -> Any:
    # A tool's arguments are validated again, and validation reads a field by its alias.
    by_alias = True if name in ("tool_args", "arguments") else None
    return _adapter(name).dump_python(value, mode="json", by_alias=by_alias)


def context_of(params: object) -> Context:
    context: Context = getattr(params, "ctx", None) or params.run_context  # type: ignore[attr-defined]
    return context


def _own_fields(params: Any) -> Values:
    names = (field.name for field in fields(params) if field.name not in _CONTEXT_FIELDS)
    return {name: getattr(params, name) for name in names}


@dataclass(frozen=True)
class _Transport:
    """Carries one kind of parameters. `load` takes the run's deps as its `runtime`."""

    restore: Callable[[Values, object], Context]
    serialize: Callable[[Context], Values]
    join: Callable[[Context, Values], Any]
    split: Callable[[Any], Values]

    def dump(self, params: Any) -> Values:
        context = {
            # Sorted, so that every process writes the same JSON.
            name: sorted(value) if isinstance(value, set | frozenset) else value
            for name, value in self.serialize(context_of(params)).items()
        }
        values = self.split(params) | {"context": context}
        return {name: _to_json(name, value) for name, value in values.items()}

    def load(self, payload: Values, *, runtime: object) -> Any:
        values = {name: _adapter(name).validate_python(value) for name, value in payload.items()}
        return self.join(self.restore(values.pop("context"), runtime), values)


class Transports(ParameterTransports):
    """Gives the library a transport for each operation of one agent."""

    _function_args_round_trip = True  # A model that forbids extra fields refuses its computed ones.

    def __init__(
        self,
        agent: AbstractAgent[Any, Any],
        spec: DurabilityEngineSpec,
        context_type: type[DurableRunContext[Any]],
    ) -> None:
        self._agent = agent
        self._spec = spec
        self._context_type = context_type

    def _restore(self, values: Values, deps: object) -> Context:
        ctx = self._context_type.restore(
            values, deps=deps, agent=self._agent, engine_spec=self._spec
        )
        restore_tracer(ctx, self._agent)
        return ctx

    def _transport(
        self, join: Callable[[Context, Values], Any], split: Callable[[Any], Values] = _own_fields
    ) -> _Transport:
        return _Transport(self._restore, self._context_type.serialize_run_context, join, split)

    def _by_fields(self, kind: type) -> _Transport:
        (name,) = (field.name for field in fields(kind) if field.name in _CONTEXT_FIELDS)
        return self._transport(lambda ctx, values: kind(**values, **{name: ctx}))

    def model_request(self, result_type: object) -> _Transport:
        return self._by_fields(ModelRequestParams)

    def cancel_suspended_response(self) -> _Transport:
        return self._by_fields(ModelCancelSuspendedResponseParams)

    def event_stream_handler(self) -> _Transport:
        return self._by_fields(EventStreamHandlerParams)

    def capability_operation(self, declaration: CapabilityMethodDeclaration) -> _Transport:
        return self._by_fields(CapabilityOperationParams)

    def workspace_call(self) -> _Transport:
        return self._by_fields(WorkspaceCallParams)

    def get_tools(self, toolset: AbstractToolset[Any]) -> _Transport:
        return self._by_fields(ToolsetGetToolsParams)

    get_instructions = dynamic_get_tools = get_tools

    def dynamic_call(self, toolset: AbstractToolset[Any]) -> _Transport:
        return self._by_fields(DynamicToolsetCallToolParams)

    def compact_messages(self) -> _Transport:
        def split(params: ModelCompactMessagesParams) -> Values:
            values = _own_fields(params)
            request = values.pop("request_context")
            names = ("messages", "model_settings", "model_request_parameters", "streaming")
            return values | {name: getattr(request, name) for name in names}

        def join(ctx: Context, values: Values) -> ModelCompactMessagesParams:
            model_id, instructions = values.pop("model_id"), values.pop("instructions")
            streaming = values.pop("streaming")
            # The library puts the model in, once it has resolved `model_id`.
            request = ModelRequestContext(model=None, **values)  # type: ignore[arg-type]
            request.model_id, request.streaming = model_id, streaming
            return ModelCompactMessagesParams(
                model_id, request_context=request, instructions=instructions, run_context=ctx
            )

        return self._transport(join, split)

    def function_call(self, toolset: Any) -> _Transport:
        def split(params: ToolsetCallToolParams) -> Values:
            values = _own_fields(params)
            tool = values.pop("tool")
            renamed = (
                {"original_name": name} if (name := getattr(tool, "original_name", "")) else {}
            )
            return values | {"tool_def": tool.tool_def} | renamed

        def join(ctx: Context, values: Values) -> ToolsetCallToolParams:
            name, args, tool_def = (values.pop(key) for key in ("name", "tool_args", "tool_def"))
            try:
                tool = toolset.tool_for_tool_def(tool_def, ctx=ctx, **values)
            except KeyError:
                raise UserError(
                    f"This build's agent has no tool named {name!r}. Keep a tool until the runs "
                    "that have called it have closed."
                ) from None
            return ToolsetCallToolParams(name, tool_args=args, ctx=ctx, tool=tool)

        return self._transport(join, split)

    mcp_call = function_call

    async def prepare_function_call(
        self, toolset: FunctionToolset[Any], params: ToolsetCallToolParams
    ) -> ToolsetCallToolParams:
        return await revalidate_function_call(toolset, params, engine_spec=self._spec)
