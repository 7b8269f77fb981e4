"""Waiting, for as long as it takes, for a person to approve a tool call or answer a question."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, Self
from uuid import NAMESPACE_OID, uuid5

from pydantic import JsonValue
from pydantic_ai import (
    DeferredToolRequests,
    DeferredToolResults,
    RunContext,
    ToolDenied,
    UserError,
)
from pydantic_ai.durable_exec import (
    JSON_CODEC,
    CapabilityOperationParams,
    ExternalEventError,
    ExternalEventWaiter,
)
from pydantic_ai.external_events import _before_park, _OperationAsk

from driftway.extras.pydantic_ai.streaming import emit_event
from driftway.model.names import Duration, trim
from driftway.replay.loop.event_loop import running_loop
from driftway.workflow import Workflow, emit, info, query, update, uuid4, wait_condition


@dataclass(frozen=True)
class Approval:
    """A tool call that waits for a decision.

    ```python
    for approval in await run.query(Support.approvals):
        await run.update(Support.approve, approval.id)
    ```
    """

    id: str
    """Names this call, and no other of any run."""
    tool: str
    args: dict[str, Any]
    metadata: dict[str, Any] = field(default_factory=dict)
    """What the tool gave to `ApprovalRequired`."""


@dataclass
class _Event:
    """A wait for the answer to a resume token."""

    calls: DeferredToolRequests | None = None
    """The tool calls that the answer must resolve, if that is what the wait is for."""
    outcome: tuple[JsonValue] | ExternalEventError | None = None


class _Waits:
    """The open waits of one run. The agent's code opens them, and the handlers end them."""

    def __init__(self) -> None:
        self.approvals: dict[str, Approval] = {}
        self.decisions: dict[str, bool | ToolDenied] = {}
        self.events: dict[str, _Event] = {}

    def decide(self, id: str, decision: bool | ToolDenied) -> None:
        if self.approvals.pop(id, None) is not None:
            self.decisions[id] = decision
            emit({"event_kind": "approval_decided", "id": id, "approved": decision is True})


class AgentWorkflow(Workflow):
    """A base class for workflows whose agents wait for approvals or for other outside answers.

    ```python
    class Support(AgentWorkflow):
        async def handle(self, question: str) -> str:
            return (await agent.run(question)).output
    ```
    """

    _agent_waits: _Waits

    def __new__(cls) -> Self:
        # Not in `__init__`, which a subclass may replace without calling this one.
        self = super().__new__(cls)
        self._agent_waits = _Waits()
        return self

    @query
    def approvals(self) -> list[Approval]:
        """Return the tool calls that wait for a decision, oldest first."""
        return list(self._agent_waits.approvals.values())

    @update
    def approve(self, id: str) -> None:
        """Let a waiting tool call run."""
        self._decide(id, True)

    @update
    def deny(self, id: str, reason: str = "") -> None:
        """Refuse a waiting tool call. The model is told the reason."""
        self._decide(id, ToolDenied(reason) if reason else False)

    def _decide(self, id: str, decision: bool | ToolDenied) -> None:
        self._agent_waits.decide(_normalize(id), decision)

    @approve.validator
    @deny.validator
    def _check_approval(self, id: str, reason: str = "") -> None:
        if _normalize(id) not in self._agent_waits.approvals:
            raise ValueError(
                f"No tool call with the id {id!r} waits for a decision. It may have been decided "
                "already. The query `approvals` lists those that wait."
            )

    @update
    def resolve_event(self, token: str, payload: Any) -> None:
        """Answer the resume token of pydantic-ai's `wait_for_external_event` with JSON."""
        self._agent_waits.events[_normalize(token)].outcome = (payload,)

    @update
    def fail_event(self, token: str, reason: str) -> None:
        """Say that no answer to a resume token will come."""
        self._agent_waits.events[_normalize(token)].outcome = ExternalEventError(reason)

    @fail_event.validator
    def _check_token(self, token: str, reason: str = "") -> None:
        event = self._agent_waits.events.get(_normalize(token))
        if event is None or event.outcome is not None:
            raise ValueError(f"Nothing waits for the token {token!r}. It may have been answered.")

    @resolve_event.validator
    def _check_answer(self, token: str, payload: Any) -> None:
        self._check_token(token)
        # The library would raise for a bad answer only once history has it.
        if calls := self._agent_waits.events[_normalize(token)].calls:
            results = JSON_CODEC.load(DeferredToolResults, payload)
            waiting = {call.tool_call_id for call in (*calls.approvals, *calls.calls)}
            answered = {*results.approvals, *results.calls}
            if answered != waiting or not waiting >= {*results.metadata, *results.answered_by}:
                raise ValueError(f"The answer must resolve exactly these calls: {sorted(waiting)}.")
            calls.build_results(approvals=results.approvals, calls=results.calls)


def _normalize(id: str) -> str:
    return trim(id).lower()


def _own_waits() -> _Waits | None:
    workflow = running_loop().state.instance
    return workflow._agent_waits if isinstance(workflow, AgentWorkflow) else None


async def decisions_on(
    ctx: RunContext[Any], requests: DeferredToolRequests, timeout: Duration | None
) -> DeferredToolResults | None:
    """Wait until each call that needs approval is decided. Return None if the run cannot wait."""
    waits = _own_waits()
    if waits is None or not requests.approvals:
        return None
    call_ids = {}
    for call in requests.approvals:
        # A model may use one id for many calls, and an old decision must never fit a new call.
        id = uuid5(
            NAMESPACE_OID, f"{info().run_id} {info().steps} {ctx.run_id} {call.tool_call_id}"
        )
        call_ids[id.hex] = call.tool_call_id
        metadata = JSON_CODEC.dump(Any, requests.metadata.get(call.tool_call_id, {}))
        waits.approvals[id.hex] = Approval(id.hex, call.tool_name, call.args_as_dict(), metadata)
        emit_event({"event_kind": "approval_requested", **vars(waits.approvals[id.hex])})
    try:
        with suppress(TimeoutError):
            await wait_condition(lambda: call_ids.keys() <= waits.decisions.keys(), timeout)
    finally:
        for key in call_ids:
            waits.decide(key, ToolDenied("Nobody approved this call in time."))
    return requests.build_results(
        approvals={call: waits.decisions.pop(key) for key, call in call_ids.items()}
    )


def note_deferred_calls(params: object) -> None:
    """If this operation hands out a token for deferred tool calls, remember which calls."""
    if isinstance(params, CapabilityOperationParams) and (waits := _own_waits()):
        calls, token = params.arguments.get("requests"), params.arguments.get("token")
        if isinstance(calls, DeferredToolRequests) and token in waits.events:
            waits.events[token].calls = calls


class Waiter(ExternalEventWaiter):
    """Implements pydantic-ai's `wait_for_external_event` with the updates of `AgentWorkflow`."""

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        if not isinstance(ask, _OperationAsk):
            raise UserError(
                f"The function that hands out the token of {name!r} must run as an activity. Give "
                "its capability an id, as in HandleDeferredToolCalls(handler, id='approvals')."
            )
        waits = _own_waits()
        events = {} if waits is None else waits.events
        token = uuid4().hex
        event = events[token] = _Event()
        try:
            if (answer := await ask.dispatch(token)) is not None:
                return answer
            if waits is None:
                raise UserError(
                    f"{info().type} cannot receive the answer to {name!r}. "
                    "Make it a subclass of AgentWorkflow."
                )
            if event.outcome is None:
                await _before_park(token)
            with suppress(TimeoutError):
                await wait_condition(lambda: event.outcome is not None, timeout)
        finally:
            del events[token]
        if isinstance(event.outcome, tuple):
            return event.outcome[0]
        raise event.outcome or ExternalEventError(f"No answer came within {timeout}.")
