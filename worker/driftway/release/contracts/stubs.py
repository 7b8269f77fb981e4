"""Compare a build's stubs with the contracts that their own services' workers have stored."""

import inspect
from collections.abc import AsyncIterator, Iterator
from typing import Any

from driftway.definition import App
from driftway.definition.contracts import activity_contract, workflow_contract
from driftway.model.contracts import Contract, Function
from driftway.model.locations import format_location
from driftway.model.payloads.shape_reader import ShapeReader
from driftway.release.contracts.examples import Examples, TolerantFitter
from driftway.release.findings import Problem
from driftway.store.database import Database
from driftway.store.writes import contracts
from driftway.workflow import Activity

_CURE = "Make the stub's signature match that service's code, or deploy that service first."


async def stub_problems(database: Database, app: App) -> AsyncIterator[Problem]:
    """Yield the calls and results that would not fit, going by the owner's last build to load."""
    for stub in app.stubs:
        name, declared, fn = _describe(stub)
        if not (builds := await contracts.of_every_build(database, name)):
            continue
        code = inspect.unwrap(fn).__code__
        location = format_location(code.co_filename, code.co_firstlineno)
        for cause in _differences(name, declared, builds[0]):
            yield Problem("stub differs", name, location, cause, _CURE)


def _describe(stub: Any) -> tuple[str, Contract, Any]:
    if isinstance(stub, Activity):
        return stub.name, activity_contract(stub, ShapeReader()).as_task(stub.name), stub.fn
    return stub.workflow_name, workflow_contract(stub, (), ShapeReader()), stub.handle


def _differences(name: str, stub: Contract, owner: Contract) -> Iterator[str]:
    pairs = {name: (stub.body, owner.body)}
    for kind in ("signal", "update", "query"):
        for handler, function in stub.handlers(kind).items():
            pairs[f"the {kind} {handler} of {name}"] = function, owner.handlers(kind).get(handler)
    for what, (declared, real) in pairs.items():
        assert declared is not None
        if real is None:
            yield f"The stub declares {what}, which its service does not have."
        elif reason := _call_misfit(stub, declared, owner, real):
            yield f"The service would refuse a call of {what} that the stub allows: {reason}."
        elif reason := _result_misfit(stub, declared, owner, real):
            yield f"The stub could not read what {what} returns: the result{reason}."


def _call_misfit(stub: Contract, declared: Function, owner: Contract, real: Function) -> str | None:
    examples = Examples(stub.types)
    keywords = {
        parameter.name: value
        for parameter in declared.parameters
        if parameter.kind == "keyword"
        for value in examples.values(parameter.shape)[:1]
    }
    calls = examples.calls(declared)
    reasons = (real.misfit(TolerantFitter(owner.types), args, keywords) for args in calls)
    return next(filter(None, reasons), None)


def _result_misfit(
    stub: Contract, declared: Function, owner: Contract, real: Function
) -> str | None:
    results = Examples(owner.types).values(real.result)
    reasons = (TolerantFitter(stub.types).misfit(declared.result, value) for value in results)
    return next(filter(None, reasons), None)
