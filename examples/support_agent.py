"""A support agent that looks orders up, and refunds one only when a person has approved it.

It needs `driftway[pydantic-ai]`. Run one conversation, with the days of waiting skipped:

    python examples/support_agent.py

Or run `dw dev examples/support_agent.py`, and in another terminal in the same folder:

    uvicorn --app-dir examples support_agent:app

Then open http://localhost:8000, and kill or edit the worker whenever you like. The model is a
script, so no key is needed. For a real one, set SUPPORT_MODEL to a name such as `openai:gpt-5`.
The page has no login: add yours before anyone else can reach it.
"""

import asyncio
import json
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from pathlib import Path

import msgspec
from pydantic_ai import Agent, ModelMessage, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from driftway.client import Client, RunClosedError, RunNotFoundError, UpdateRefusedError
from driftway.extras.pydantic_ai import AgentWorkflow, Durability
from driftway.workflow import current_activity

ORDER_TOTALS = {"o-17": 40, "o-18": 125}


async def script(messages: list[ModelMessage], _: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
    """Stands in for a language model: look the order up, ask for a refund, and report."""
    question = next(part for part in messages[0].parts if isinstance(part, UserPromptPart))
    order = [*re.findall(r"o-\d+", str(question.content)), "unknown"][0]
    last, tool = messages[-1].parts[-1], None
    if not isinstance(last, ToolReturnPart):
        text, tool = "Let me look that up.", "order_total"
    elif last.tool_name == "refund":
        text = f"I have {last.content}." if last.outcome == "success" else "I may not refund it."
    elif last.content is None:
        text = "I cannot find that order. Try o-17."
    else:
        text, tool = f"It cost {last.content}. I will ask for a refund.", "refund"
    for word in re.findall(r"\S+\s*", text):
        await asyncio.sleep(0.02)
        yield word
    if tool:
        yield {1: DeltaToolCall(tool, json.dumps({"order": order}))}


agent = Agent(
    os.environ.get("SUPPORT_MODEL") or FunctionModel(stream_function=script),
    name="support",
    instructions="Help the customer. Look an order up before you refund it.",
    capabilities=[Durability(approval_timeout=timedelta(days=7))],
)


@agent.tool_plain
def order_total(order: str) -> int | None:
    """Return what an order cost, or nothing if there is no such order."""
    return ORDER_TOTALS.get(order)


@agent.tool_plain(requires_approval=True)
def refund(order: str) -> str:
    """Refund an order in full."""
    # A tool runs at least once, so a payment service would be given this key.
    print(f"Refunding {order} with the key {current_activity().idempotency_key}")
    return f"refunded {ORDER_TOTALS[order]} for order {order}"


class Support(AgentWorkflow):
    async def handle(self, question: str) -> str:
        return (await agent.run(question)).output


class Question(msgspec.Struct):
    text: str


class Decision(msgspec.Struct):
    approval: str
    approved: bool


async def page(request: Request) -> Response:
    return FileResponse(Path(__file__).with_suffix(".html"))


async def ask(request: Request) -> Response:
    question = msgspec.json.decode(await request.body(), type=Question)
    run = await request.state.client.start(Support, question.text)
    return JSONResponse({"id": run.id}, 201)


async def decide(request: Request) -> Response:
    decision = msgspec.json.decode(await request.body(), type=Decision)
    run = request.state.client.run(request.path_params["id"])
    await run.update(Support.approve if decision.approved else Support.deny, decision.approval)
    return Response(status_code=204)


async def events(request: Request) -> Response:
    run = request.state.client.run(request.path_params["id"])
    await run.describe()  # An unknown id is a 404, which cannot be sent once the stream has begun.

    async def lines() -> AsyncIterator[bytes]:
        # A browser that reconnects sends the id of the last event that it has.
        async for item in run.stream(after=request.headers.get("last-event-id")):
            yield b"id: %d\ndata: %b\n\n" % (item.cursor, msgspec.json.encode(item))
        yield b"event: end\ndata: %b\n\n" % (await run.describe()).status.encode()

    return StreamingResponse(lines(), media_type="text/event-stream")


STATUSES = {
    msgspec.DecodeError: 400,
    RunNotFoundError: 404,
    RunClosedError: 409,
    UpdateRefusedError: 409,
}


async def refuse(request: Request, error: Exception) -> Response:
    status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
    return JSONResponse({"error": str(error)}, status)


@asynccontextmanager
async def lifespan(app: Starlette) -> AsyncIterator[dict[str, Client]]:
    async with Client() as client:
        yield {"client": client}


app = Starlette(
    routes=[
        Route("/", page),
        Route("/chats", ask, methods=["POST"]),
        Route("/chats/{id}/decisions", decide, methods=["POST"]),
        Route("/chats/{id}/events", events),
    ],
    exception_handlers=dict.fromkeys(STATUSES, refuse),
    lifespan=lifespan,
)


async def main() -> None:
    from driftway.testing import WorkflowEnvironment

    async with WorkflowEnvironment(Support) as env:
        run = await env.client.start(Support, "Please refund order o-17")
        await env.sleep(timedelta(days=3))
        for approval in await run.query(Support.approvals):
            print("Approving", approval.tool, approval.args)
            await run.update(Support.approve, approval.id)
        print(await run.result())


if __name__ == "__main__":
    asyncio.run(main())
