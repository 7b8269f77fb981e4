"""Ask a waiting run its queries. History records none, so replay cannot show that one is broken."""

import ast
from collections.abc import Iterator

from driftway.definition import Definition
from driftway.definition.revision import project_modules
from driftway.definition.sources import Source
from driftway.model.exports import Export
from driftway.release.findings import Problem
from driftway.release.samples import sample_calls
from driftway.release.statements import location_of
from driftway.replay import Blocked, Deployment, Execution
from driftway.worker.workflows.watchdog import WATCHDOG, Overrun


def query_problems(definition: Definition, run: Export) -> list[Problem]:
    """Return a problem for each query that uses a name which nothing defines."""
    if not (definition.contract.queries and run.turns):
        return []
    execution = Execution(definition, Deployment())
    with WATCHDOG:
        try:
            execution.replay_all(WATCHDOG.each(run.turns, execution))
            return [
                found for name in definition.contract.queries for found in _ask(execution, name)
            ]
        except Blocked:
            return []  # Replay reports that itself.
        finally:
            execution.discard()
            WATCHDOG.watch(None)


def _ask(execution: Execution, name: str) -> Iterator[Problem]:
    definition = execution.definition
    handler = definition.interface.handlers["query", name]
    for call in sample_calls(handler.signature)[:1]:
        WATCHDOG.watch(execution)
        try:
            execution.query(name, call.args)
        except (Exception, Overrun) as error:  # It may not suit these arguments or this moment.
            if _is_undefined(error, execution):
                cause = f"The query {name} raises {type(error).__name__}: {error}."
                cure = "Fix the name, or give it a value."
                yield Problem("broken query", definition.name, location_of(handler.fn), cause, cure)


def _is_undefined(error: BaseException, execution: Execution) -> bool:
    if isinstance(error, AttributeError) and error.obj is execution.instance:
        return _is_never_set(execution.definition, error.name)
    return type(error) is NameError


def _is_never_set(definition: Definition, attribute: str | None) -> bool:
    read, written = False, set()
    for module in project_modules(definition.covered, definition.project):
        for node in ast.walk(ast.parse(Source.of(module).text)):
            match node:
                case ast.Attribute(attr=name, ctx=ast.Load()) if name == attribute:
                    read = True
                case ast.Attribute(attr=name):
                    written.add(name)
                case ast.Name(id="setattr" | "vars" as name):
                    written.add(name)
    return read and written.isdisjoint((attribute, "setattr", "vars", "__dict__"))
