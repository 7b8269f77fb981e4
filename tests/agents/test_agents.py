"""Agents in workflows, on the test kit. It replays every run from the start as it closes."""

import asyncio
import gc
import os
import time
import weakref
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, timedelta
from random import Random

import pytest
from pydantic import BaseModel
from pydantic_ai import (
    Agent,
    DeferredToolRequests,
    ModelHTTPError,
    ModelMessage,
    ModelResponse,
    RunContext,
    TextPart,
    ToolCallPart,
    UsageLimits,
)
from pydantic_ai.capabilities import HandleDeferredToolCalls, ModelFallback
from pydantic_ai.durable_exec import DurableRunContext
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.test import TestModel

from driftway.client import RunFailedError, UpdateRefusedError
from driftway.definition import App
from driftway.extras.pydantic_ai import AgentWorkflow, Durability
from driftway.extras.pydantic_ai.determinism import model_for_workflow
from driftway.model.errors import DefinitionError, UsageError
from driftway.workflow import ActivityError, Retry, Workflow, continue_as_new, current_activity
from tests.agents.support import result_of
from tests.space import until

pytestmark = pytest.mark.long


@pytest.fixture
def workflow_servers(shared_servers):
    return shared_servers


def asking(agent, **options):
    class Ask(AgentWorkflow):
        async def handle(self, prompt: str) -> str:
            return (await agent.run(prompt, **options)).output

    return Ask


async def started(env, agent, **options):
    workflow = asking(agent, **options)
    await env.deploy(workflow)
    return await env.client.start(workflow, "go")


def failing_with(*errors):
    left = list(errors)

    def respond(messages, info):
        if left:
            raise left.pop(0)
        return ModelResponse([TextPart(f"attempt {current_activity().attempt}")])

    return FunctionModel(respond)


@dataclass
class Customer:
    name: str
    since: date


class Forecast(BaseModel):
    city: str


def weather(ctx: RunContext[Customer], day: date) -> str:
    # The scan at load would refuse both calls in workflow code.
    assert time.time() and os.environ.get("PATH")
    return f"{ctx.deps.name} {ctx.deps.since.year} {type(day).__name__}"


forecaster = Agent(
    "test",
    name="forecaster",
    deps_type=Customer,
    output_type=Forecast,
    tools=[weather],
    capabilities=[Durability()],
)


@forecaster.instructions
def greeting(ctx: RunContext[Customer]) -> str:
    return f"Greet {ctx.deps.name}"


class Chat(Workflow):
    async def handle(self, customer: Customer) -> tuple[Forecast, list[ModelMessage]]:
        first, _ = await asyncio.gather(
            forecaster.run("Rain?", deps=customer), forecaster.run("Snow?", deps=customer)
        )
        last = await forecaster.run("Sure?", deps=customer, message_history=first.all_messages())
        return last.output, last.all_messages()


async def test_an_ordinary_agent_runs_in_a_workflow(space, client, cache):
    async with space.worker(Chat, cache=cache):
        run = await client.start(Chat, Customer("Ada", date(2020, 1, 1)))
        output, messages = await result_of(run)
    assert output == Forecast(city="a")
    assert messages[0].instructions == "Greet Ada"
    assert messages[2].parts[0].content == "Ada 2020 date"
    names = [item.event.name for item in await run.history() if item.type == "ActivityScheduled"]
    assert names.count("forecaster__model.request_stream") == 5
    assert names.count("forecaster__function_toolset__<agent>.call_tool") == 2


async def test_the_agent_still_works_outside_a_workflow():
    result = await forecaster.run("Rain?", deps=Customer("Ada", date(2020, 1, 1)))
    assert result.output == Forecast(city="a")


async def test_a_model_that_is_named_may_read_the_environment(workflow_env, monkeypatch):
    build = TestModel.__init__

    def build_with_key(self, **options):
        os.environ.get("PROVIDER_API_KEY")
        build(self, **options)

    monkeypatch.setattr(TestModel, "__init__", build_with_key)
    model_for_workflow.cache_clear()
    run = await started(workflow_env, Agent("test", name="named", capabilities=[Durability()]))
    assert await result_of(run) == "success (no tool calls)"


async def test_tokens_and_tool_events_stream_once_each(workflow_env):
    handled = []

    async def handler(ctx, events):
        handled.extend([event.event_kind async for event in events])

    model = TestModel(custom_output_text="It will rain all day")
    agent = Agent(model, name="talker", capabilities=[Durability(event_stream_handler=handler)])
    agent.tool_plain(name="huge")(lambda: "x" * 1_100_000)
    run = await started(workflow_env, agent)
    await result_of(run)
    events = [item.value async for item in run.stream()]
    deltas = [event["delta"] for event in events if event["event_kind"] == "part_delta"]
    assert "".join(delta["content_delta"] for delta in deltas) == "It will rain all day"
    assert {"event_kind": "omitted", "omitted_kind": "function_tool_result"} in events
    assert [event.get("omitted_kind", event["event_kind"]) for event in events] == handled


@pytest.mark.parametrize(("asked", "waited"), [("600", 600), ("999999", 3600)])
async def test_a_rate_limit_is_retried_when_the_provider_says(workflow_env, asked, waited):
    model = failing_with(ModelHTTPError(429, "m", headers={"Retry-After": asked}))
    run = await started(
        workflow_env, Agent(model, name="a", capabilities=[Durability(stream=False)])
    )
    began = await workflow_env.now()
    assert await run.result() == "attempt 2"
    assert waited - 30 < (await workflow_env.now() - began).total_seconds() < waited + 120


async def test_an_outage_is_retried_and_a_refusal_fails_the_run(workflow_env):
    model = failing_with(ModelHTTPError(503, "m"), OSError(), ModelHTTPError(401, "m", "Bad key"))
    run = await started(
        workflow_env, Agent(model, name="a", capabilities=[Durability(stream=False)])
    )
    with pytest.raises(RunFailedError, match=r"ModelHTTPError: status_code: 401.*Bad key"):
        await run.result(timeout=30)


async def test_a_workflow_catches_a_model_error_by_its_class(workflow_env):
    options = {"retry": Retry(non_retryable=["ModelAPIError"])}
    durability = Durability(stream=False, model_options=options)
    agent = Agent(failing_with(ModelHTTPError(503, "m")), name="a", capabilities=[durability])

    class Careful(Workflow):
        async def handle(self) -> int:
            try:
                await agent.run("go")
            except ModelHTTPError as error:
                return error.status_code
            return 200

    await workflow_env.deploy(Careful)
    assert await result_of(await workflow_env.client.start(Careful)) == 503


async def test_a_fallback_model_is_tried_at_once(workflow_env):
    spare = TestModel(custom_output_text="spare")
    capabilities = [ModelFallback("spare"), Durability(stream=False, models={"spare": spare})]
    agent = Agent(failing_with(ModelHTTPError(503, "m")), name="a", capabilities=capabilities)
    assert await (await started(workflow_env, agent)).result(timeout=30) == "spare"


async def test_a_spent_budget_fails_the_run(workflow_env):
    agent = Agent(TestModel(), name="a", capabilities=[Durability()])
    agent.tool_plain(name="noop")(lambda: 1)
    run = await started(workflow_env, agent, usage_limits=UsageLimits(request_limit=1))
    with pytest.raises(RunFailedError, match="UsageLimitExceeded"):
        await run.result(timeout=30)


async def test_a_tool_has_its_own_options(workflow_env):
    options = {"flaky": {"retry": Retry(max_attempts=2)}}
    agent = Agent(TestModel(), name="a", capabilities=[Durability(options_by_tool=options)])

    @agent.tool_plain
    def flaky() -> None:
        raise OSError("It is down")

    class Careful(Workflow):
        async def handle(self) -> str:
            try:
                return (await agent.run("go")).output
            except ActivityError as error:
                return f"{error.cause.type} on attempt {error.attempts}"

    await workflow_env.deploy(Careful)
    assert await (await workflow_env.client.start(Careful)).result() == "OSError on attempt 2"


def test_mistakes_are_refused_before_any_run():
    with pytest.raises(UsageError, match="no option 'timeuot'"):
        Durability(options_by_tool={"search": {"timeuot": 5}})
    agent = Agent(TestModel(), name="a", deps_type=asyncio.Lock, capabilities=[Durability()])
    with pytest.raises(DefinitionError, match="'deps' of a__"):
        App.of(asking(agent))


def paying(*capabilities, **options):
    def respond(messages, info):
        if len(messages) == 1:
            return ModelResponse([ToolCallPart("pay", {"sum": n}, f"call-{n}") for n in (1, 2, 3)])
        return ModelResponse([TextPart("; ".join(part.content for part in messages[-1].parts))])

    capabilities = [*capabilities, Durability(stream=False, **options)]
    agent = Agent(FunctionModel(respond), name="payer", capabilities=capabilities)

    @agent.tool_plain(requires_approval=True)
    async def pay(sum: int) -> str:
        return f"paid {sum}"

    return agent


async def test_tool_calls_wait_days_for_a_decision_each(workflow_env):
    run = await started(workflow_env, paying(approval_timeout=timedelta(days=7)))
    await workflow_env.sleep(timedelta(days=6))
    first, second, third = await run.query(AgentWorkflow.approvals)
    assert (first.tool, first.args) == ("pay", {"sum": 1})
    await run.update(AgentWorkflow.approve, f" {first.id.upper()}\n")
    await run.update(AgentWorkflow.deny, second.id, "Too much")
    for id in (second.id, "made-up"):
        with pytest.raises(UpdateRefusedError, match="No tool call"):
            await run.update(AgentWorkflow.approve, id)
    assert await run.query(AgentWorkflow.approvals) == [third]
    assert await run.result() == "paid 1; Too much; Nobody approved this call in time."


async def test_a_resume_token_takes_only_a_fitting_answer(workflow_env):
    tokens = []

    async def send_token(ctx, requests, token):
        tokens.append(token)

    run = await started(workflow_env, paying(HandleDeferredToolCalls(send_token, id="ask")))
    await workflow_env.sleep(timedelta(days=3))
    (token,) = tokens
    for bad in ("yes", {"approvals": {"other": True}}, {"approvals": {"call-1": True}}):
        with pytest.raises(UpdateRefusedError):
            await run.update(AgentWorkflow.resolve_event, token, bad)
    answer = {"approvals": dict.fromkeys(("call-1", "call-2", "call-3"), True)}
    with pytest.raises(UpdateRefusedError, match="Nothing waits"):
        await run.update(AgentWorkflow.resolve_event, "made-up", answer)
    await run.update(AgentWorkflow.resolve_event, token, answer)
    assert await result_of(run) == "paid 1; paid 2; paid 3"


async def test_a_plain_workflow_gets_the_deferred_calls_instead_of_waiting(workflow_env):
    agent = paying()

    class Plain(Workflow):
        async def handle(self) -> int:
            result = await agent.run("go", output_type=[str, DeferredToolRequests])
            return len(result.output.approvals)

    await workflow_env.deploy(Plain)
    assert await result_of(await workflow_env.client.start(Plain)) == 3


async def test_a_conversation_continues_as_new_and_a_tool_can_read_the_prompt(workflow_env):
    class WithPrompt(DurableRunContext):
        @classmethod
        def serialize_run_context(cls, ctx):
            return super().serialize_run_context(ctx) | {"prompt": ctx.prompt}

    agent = Agent(TestModel(), name="a", capabilities=[Durability(run_context_type=WithPrompt)])

    @agent.tool
    def echo(ctx: RunContext) -> str:
        return ctx.prompt

    class Endless(Workflow):
        async def handle(self, messages: list[ModelMessage]) -> tuple[int, str]:
            result = await agent.run("hello", message_history=messages)
            if not messages:
                continue_as_new(result.all_messages())
            return len(result.all_messages()), result.output

    await workflow_env.deploy(Endless)
    run = await workflow_env.client.start(Endless, [])
    assert await run.result(timeout=30) == (6, '{"echo":"hello"}')


async def test_a_conversation_of_over_2_mib_outlives_a_new_prompt(space, client):
    sizes = []

    def respond(messages, info):
        sizes.append(sum(len(getattr(part, "content", "")) for m in messages for part in m.parts))
        turn = len(messages) // 2
        if turn > 10:
            return ModelResponse([TextPart(info.instructions)])
        return ModelResponse([ToolCallPart("read" if turn < 10 else "file", {"page": turn})])

    def build(instructions):
        capabilities = [Durability(stream=False)]
        agent = Agent(
            FunctionModel(respond), name="a", instructions=instructions, capabilities=capabilities
        )
        agent.tool_plain(name="read")(lambda page: Random(page).randbytes(110_000).hex())
        agent.tool_plain(name="file", requires_approval=True)(lambda page: "filed")
        return asking(agent)

    async with space.worker(old := build("Be long")):
        run = await client.start(old, "go")
        (approval,) = await until(lambda: run.query(old.approvals))
    async with space.worker(new := build("Be brief")):
        await run.update(new.approve, approval.id)
        assert await result_of(run) == "Be brief"
    assert len(sizes) == 12 and sizes[-1] > 2 << 20


def hanging(running):
    agent = Agent(TestModel(), name="a", capabilities=[Durability()])

    async def hang() -> None:
        running.append(True)
        try:
            await asyncio.Event().wait()
        finally:
            running.pop()

    for name in ("first", "second", "third"):
        agent.tool_plain(name=name)(hang)
    return agent


async def test_cancelling_the_run_stops_its_tools(workflow_env):
    running = []
    run = await started(workflow_env, hanging(running))
    await until(lambda: len(running) == 3)
    await run.cancel()
    with pytest.raises(RunFailedError, match="cancelled"):
        await result_of(run)
    assert not running


async def test_a_timeout_stops_the_agent(space, client, cache):
    agent = hanging([])

    class Impatient(Workflow):
        async def handle(self) -> str:
            with suppress(TimeoutError):
                return (await asyncio.wait_for(agent.run("go"), 0.3)).output
            with suppress(TimeoutError):
                return (await agent.run("go", timeout=0.3)).output
            return "gave up"

    async with space.worker(Impatient, cache=cache):
        assert await result_of(await client.start(Impatient)) == "gave up"


async def test_a_waiting_run_that_leaves_the_cache_is_freed(space, client):
    agent, alive = paying(), weakref.WeakSet()

    class Wait(AgentWorkflow):
        async def handle(self) -> None:
            alive.add(self)  # driftway: allow
            await agent.run("go")

    async with space.worker(Wait, cache=0):
        run = await client.start(Wait)
        await until(lambda: run.query(Wait.approvals))
        await until(lambda: gc.collect() >= 0 and not alive, seconds=5)
