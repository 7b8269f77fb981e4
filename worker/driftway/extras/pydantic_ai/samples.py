"""Made-up results of an agent's activities, with which `dw check` and `dw lock` drive a run."""

from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any

from msgspec import Meta
from pydantic_ai import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.agent import AbstractAgent
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    DurableOperationId,
    ModelRequestId,
    ToolsetCallToolId,
    ToolsetValidateToolArgumentsId,
)
from pydantic_ai.models.test import _JsonSchemaTestData

_SOME_TIME = datetime(2030, 1, 1, tzinfo=UTC)


def result_annotation(agent: AbstractAgent[Any, Any], operation: DurableOperationId) -> Any:
    """Return the annotation of an operation's result. The library decodes it from plain JSON."""
    if isinstance(operation, ModelRequestId):
        return Annotated[Any, Meta(examples=_final_responses(agent))]
    if isinstance(operation, ToolsetCallToolId | ToolsetValidateToolArgumentsId):
        return Annotated[Any, Meta(examples=[{"kind": "tool_return", "result": "A result"}])]
    return Any


def _final_responses(agent: AbstractAgent[Any, Any]) -> list[Any]:
    """Return responses that end the agent's run, so that the code after it is reached."""
    output_tools = getattr(getattr(agent, "_output_toolset", None), "_tool_defs", ())
    parts: list[TextPart | ToolCallPart] = []
    for tool in output_tools:
        with suppress(Exception):  # A schema that it cannot fill only costs some coverage.
            args = _JsonSchemaTestData(tool.parameters_json_schema).generate()
            parts.append(ToolCallPart(tool.name, args, "a-call"))
    responses = (
        ModelResponse([part], timestamp=_SOME_TIME) for part in parts or [TextPart("An answer")]
    )
    return [JSON_CODEC.dump(ModelResponse, response) for response in responses]
