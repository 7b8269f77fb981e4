"""The workflows and activities that one worker serves."""

from __future__ import annotations

import hashlib
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType, ModuleType
from typing import Any

from driftway.definition.app_modules import contents
from driftway.definition.class_statements import home_of
from driftway.definition.contracts import activity_contract
from driftway.definition.definition import Definition, define_with
from driftway.definition.hazards import HazardsError
from driftway.definition.live_objects import (
    activity_methods,
    attributes,
    held_activities,
    is_a,
    is_served,
)
from driftway.definition.plain_tasks import define_task
from driftway.definition.project import Project
from driftway.definition.scanner import Scanner
from driftway.definition.sources import Namespace, Source
from driftway.model.contracts import Contract
from driftway.model.errors import DefinitionError
from driftway.model.locations import format_location
from driftway.model.payloads.shape_reader import ShapeReader
from driftway.workflow import Activity, Lifespan, Workflow
from driftway.workflow.declare import interface_of, is_workflow
from driftway.workflow.stubs import is_undeclared_stub, placeholder_error, placeholder_of


@dataclass(frozen=True, eq=False)
class App:
    """The workflows and activities that a worker serves, by name.

    ```python
    app = App.of(orders, Refund, send_email)  # A module, a workflow and an activity.
    ```
    """

    workflows: Mapping[str, Definition]
    activities: Mapping[str, Activity[..., Any]]
    """Each activity is listed under its name, and again under each of its aliases."""
    homes: Sequence[Namespace] = field(default=(), repr=False)
    """The globals of the modules in which they are defined."""
    lifespan: Lifespan[Any] | None = None
    """Opens and closes the resources that the activities share."""
    stubs: Sequence[Any] = field(default=(), repr=False, kw_only=True)
    """The workflows and activities of other services that the code declares. None is served."""
    workflows_elsewhere: frozenset[str] = frozenset()
    """The names of the app's workflows, if it has been cut down to its activities."""

    @cached_property
    def definitions(self) -> Mapping[str, Definition]:
        """Each type of run that it can advance: its workflows, and its activities as plain tasks.

        If a workflow and an activity have the same name, the name means the workflow.
        """
        tasks = {
            name: define_task(name, activity)
            for name, activity in self.activities.items()
            if name not in self.workflows_elsewhere
        }
        return {**tasks, **self.workflows}

    @cached_property
    def digest(self) -> str:
        """The source digest: a short hash of the project's loaded modules. Any edit changes it."""
        return _digest(self.homes)

    @cached_property
    def activity_contracts(self) -> Mapping[str, Contract]:
        """The contract of each activity, by name. A workflow's is `Definition.contract`."""
        return {
            name: activity_contract(activity, ShapeReader())
            for name, activity in sorted(self.activities.items())
        }

    @staticmethod
    def of(*items: ModuleType | type[Workflow] | Activity[..., Any] | Lifespan[Any]) -> App:
        """Collect the items, the contents of modules, and whatever those workflows refer to."""
        pending: list[Any] = []
        homes: list[Namespace] = []
        given = [item for item in items if is_a(item, Activity)]
        for item in items:
            if is_a(item, ModuleType):
                for module, values in contents(item).items():
                    homes.append(vars(module))
                    pending += _served_in(values)
            elif is_served(item):
                homes.append(_globals_of(item))
                pending.append(item)
            elif methods := activity_methods(item):
                raise DefinitionError(
                    "Pass an object's activities and not the object itself, as in "
                    f"Worker(..., instance.{min(methods)})."
                )
            elif not is_a(item, Lifespan):
                raise DefinitionError(
                    f"{getattr(item, '__qualname__', repr(item))} cannot be served. Pass a module, "
                    "a Workflow subclass with a handle() method, or a function marked @activity."
                )
        if all(map(_is_stub, pending)):
            names = (
                ", ".join(item.__name__ for item in items if is_a(item, ModuleType))
                or "an empty app"
            )
            raise DefinitionError(
                f"There is nothing to serve in {names}. Define or import a Workflow subclass with "
                "a handle() method, or a function marked @activity. Stubs are never served."
            )
        workflows: dict[str, Definition] = {}
        activities: dict[str, Activity[..., Any]] = {}
        scanners: dict[object, Scanner] = {}
        for found in pending:
            _refuse_undeclared_stub(found)
            if _is_stub(found):
                # A bad annotation fails now, not in the first call.
                _ = found.signature if is_a(found, Activity) else interface_of(found)
            elif is_a(found, Activity):
                found.note_loaded()
                for name in (found.name, *found.aliases):
                    activities[name] = _choose(name, activities.get(name, found), found, given)
                _ = found.signature  # A bad annotation fails now, not in the first task.
            elif found.workflow_name not in workflows:
                definition = workflows[found.workflow_name] = define_with(found, scanners)
                homes.append(_globals_of(found))
                pending += definition.reaches
            elif (other := workflows[found.workflow_name].cls) is not found:
                raise _duplicate_name_error("workflows", found.workflow_name, other, found)
        if hazards := {name: found.hazards for name, found in workflows.items() if found.hazards}:
            raise HazardsError(hazards)
        return App(
            MappingProxyType(workflows),
            MappingProxyType(activities),
            homes,
            _lifespan_of(items, [*homes, *map(_globals_of, activities.values())]),
            stubs=[*filter(_is_stub, pending)],
        )


def _is_stub(item: Any) -> bool:
    return bool(item.stub if is_a(item, Activity) else item.workflow_stub)


def _refuse_undeclared_stub(item: Any) -> None:
    """Keep a worker from taking another service's work with a body that is only `...`."""
    if _is_stub(item):
        return
    if is_a(item, Activity):
        # The other kinds fail when they are called, so that a test can still replace them.
        refused = item.queue is not None and placeholder_of(inspect.unwrap(item.fn)) == "result"
    else:
        refused = is_undeclared_stub(item.handle, item.workflow_queue)
    if refused:
        raise DefinitionError(
            placeholder_error(_describe(item.fn if is_a(item, Activity) else item))
        )


def _served_in(values: Sequence[object]) -> list[Any]:
    # A class alone is served only if a lifespan could supply its instance.
    has_lifespan = any(is_a(value, Lifespan) for value in values)
    owners = [value for value in values if has_lifespan or not is_a(value, type)]
    methods = [method for owner in owners for method in activity_methods(owner).values()]
    held = [activity for value in values for activity in held_activities(value)]
    return [*filter(is_served, values), *methods, *held]


def _choose(
    name: str,
    first: Activity[..., Any],
    second: Activity[..., Any],
    given: Sequence[Activity[..., Any]],
) -> Activity[..., Any]:
    """Return which of two activities with one name is served, or raise if they conflict.

    For a method, an instance that was passed in wins over one that was found in a module, which
    wins over the bare class.
    """
    if second.owner is not None and is_workflow(second.owner):
        raise DefinitionError(
            f"The activity {_describe(second.fn)} is a method of a workflow, but it may run on "
            "another worker and cannot use the workflow's state. Move it out of the class, and "
            "pass what it needs as arguments."
        )
    if first.fn == second.fn:
        return first
    if first.owner and second.owner:
        related = issubclass(first.owner, second.owner) or issubclass(second.owner, first.owner)
        ranks = [
            (not each.needs_instance, any(each.fn == other.fn for other in given))
            for each in (first, second)
        ]
        if related and ranks[0] != ranks[1]:
            return first if ranks[0] > ranks[1] else second
        if related and first.needs_instance:
            return first  # The instance's own class decides which override runs.
        if related:
            raise DefinitionError(
                f"The activity {_describe(first.fn)} has two instances, and a call records only "
                f"the name {name!r}. Keep one instance, and pass what differs as an argument."
            )
    raise _duplicate_name_error("activities", name, first.fn, second.fn)


def _lifespan_of(items: Sequence[object], modules: Sequence[Namespace]) -> Lifespan[Any] | None:
    """Return the lifespan that was passed in, or else the one in the app's modules."""
    values = (v for module in {id(m): m for m in modules}.values() for v in list(module.values()))
    found = {item for item in items if is_a(item, Lifespan)} or {
        value for value in values if is_a(value, Lifespan)
    }
    if len(found) > 1:
        raise DefinitionError(
            f"An app has one @lifespan, and this has {' and '.join(sorted(map(_describe, found)))}"
            ". Merge them into one that yields all the resources."
        )
    return found.pop() if found else None


def _globals_of(item: Any) -> Namespace:
    if is_a(item, Activity):
        return getattr(inspect.unwrap(item.fn), "__globals__", {})
    return home_of(item)


def _duplicate_name_error(kind: str, name: str, *duplicates: Any) -> DefinitionError:
    first, second = (_describe(item) for item in duplicates)
    return DefinitionError(
        f'Two {kind} are named {name!r}: {first} and {second}. Give one another name="...".'
    )


def _describe(item: Any) -> str:
    name = f"{item.__module__}.{item.__qualname__}"
    code = getattr(inspect.unwrap(getattr(item, "handle", item)), "__code__", None)
    return f"{name} ({format_location(code.co_filename, code.co_firstlineno)})" if code else name


def _digest(homes: Sequence[Namespace]) -> str:
    own = {id(home): home for home in homes}
    projects = {project.key: project for project in map(Project, own.values())}
    for name, module in list(sys.modules.items()):
        # Skip `__main__` unless it holds the app: one build may be started by several scripts.
        if name not in ("__main__", "__mp_main__") and is_a(module, ModuleType):
            namespace = attributes(module)
            if namespace.get("__file__") and any(
                project.owns_loaded(namespace) for project in projects.values()
            ):
                own[id(namespace)] = namespace
    texts = (Source.of(namespace).text for namespace in own.values())
    files = {
        hashlib.sha256(text if isinstance(text, bytes) else text.encode()).digest()
        for text in texts
    }
    return hashlib.sha256(b"".join(sorted(files))).hexdigest()[:16]
