"""The process that `OldBuild` starts in the old build's folder, to generate that build's futures.

Its arguments are the folders to import from, and the modules. It reads a `Request` from standard
input, and writes the futures as the last line of its output, after whatever the app prints.
"""

import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

import msgspec

from driftway.definition import App, Definition
from driftway.model.config.plugins import set_up_app
from driftway.model.exports import Export
from driftway.release.lookahead.explorer import Explorer
from driftway.release.lookahead.futures import Future, Futures, Request
from driftway.release.lookahead.inputs import Inputs, RealValues


def _import(folders: list[str], names: list[str]) -> list[ModuleType]:
    """Import those of the modules that the old build has."""
    sys.path[:0] = folders
    files = {name: [Path(folder, *name.split(".")) for folder in folders] for name in names}
    present = [
        name
        for name, paths in files.items()
        if any(p.with_suffix(".py").is_file() or (p / "__init__.py").is_file() for p in paths)
    ]
    if not present:
        sys.exit(f"It has no module {names[0]}. Name the folder from which that is imported.")
    set_up_app()
    return [importlib.import_module(name) for name in present]


def _explore(
    definition: Definition, groups: list[list[Export]], real: RealValues, marker: str | None
) -> Futures:
    found, inputs = Futures([], []), Inputs(definition, real)
    for group, runs in enumerate(groups):
        numbers = {id(run): number for number, run in enumerate(runs)}
        for reached in Explorer(definition, inputs, marker).explore(runs):
            path = [move.description for move in reached.path]
            if reached.crash is not None and not path:
                reason = reached.crash.block.message.splitlines()[0]
                sys.exit(
                    f"It cannot replay the run {reached.origin.workflow_id}: "
                    f"{reason} Name the build that is deployed now."
                )
            if reached.crash is not None:
                found.crashes.append((reached.crash.block, path))
            elif turns := reached.run.turns[len(reached.origin.turns) :]:
                number = numbers[id(reached.origin)]
                found.futures.append(Future(group, number, turns, path, reached.doubt))
    return found


def main() -> None:
    request = msgspec.json.decode(sys.stdin.buffer.read(), type=Request)
    app, real = App.of(*_import(sys.argv[1].split(os.pathsep), sys.argv[2:])), RealValues()
    for run in request.sources:
        real.learn(run)
    futures = {
        name: _explore(app.workflows[name], groups, real, request.marker)
        for name, groups in request.groups.items()
        if name in app.workflows
    }
    sys.stdout.flush()
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(futures))


if __name__ == "__main__":
    main()
