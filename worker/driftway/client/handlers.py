"""The signals, updates and queries that a run takes, from its workflow's stored contract."""

from collections.abc import Sequence

from driftway.client.views import HandlerView
from driftway.model.contracts import Contract, Function, Parameter
from driftway.model.events import TASK_FINGERPRINT, to_text
from driftway.model.payloads.shapes import Constant, show
from driftway.routing.fleet import capable
from driftway.store.database import Database
from driftway.store.reads.run_rows import RunRow
from driftway.store.writes import contracts
from driftway.store.writes.workers import WorkerInfo
from driftway.workflow.declare import HandlerKind

_KINDS: tuple[HandlerKind, ...] = ("signal", "update", "query")


async def contract_of(
    database: Database, run: RunRow, live: Sequence[WorkerInfo]
) -> Contract | None:
    if run.fingerprint == TASK_FINGERPRINT:
        return None
    serving = capable(live, run.queue, run.marker, workflow=run.type)
    fingerprints = [fingerprint for worker in serving for fingerprint in worker.fingerprints]
    return await contracts.in_use(database, run.type, run.marker, fingerprints)


def _parameter(parameter: Parameter) -> str:
    stars = {"*args": "*", "**kwargs": "**"}.get(parameter.kind, "")
    text = f"{stars}{parameter.name}: {show(parameter.shape)}"
    if isinstance(parameter.default, Constant):
        return f"{text} = {to_text(parameter.default.value)}"
    return text if parameter.default is None else f"{text} = ..."


def signature_of(kind: HandlerKind, name: str, function: Function) -> str:
    result = "" if kind == "signal" else f" -> {show(function.result)}"
    return f"{name}({', '.join(map(_parameter, function.parameters))}){result}"


def handlers_in(contract: Contract | None, is_open: bool) -> list[HandlerView]:
    if contract is None:
        return []
    return [
        HandlerView(kind, name, signature_of(kind, name, function))
        for kind in _KINDS
        if is_open or kind == "query"
        for name, function in contract.handlers(kind).items()
    ]
