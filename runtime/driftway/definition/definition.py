"""`Definition`: a workflow class together with the results of scanning its source."""

import ast
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import Any

from driftway.definition.call_sites import CallSites
from driftway.definition.change_points import change_points
from driftway.definition.class_attributes import ClassAttributes, mutable_attributes
from driftway.definition.class_statements import home_of
from driftway.definition.contracts import activity_contract, workflow_contract
from driftway.definition.draw_sites import DrawSites
from driftway.definition.fingerprint import fingerprint
from driftway.definition.hazards import Hazard, hazards
from driftway.definition.project import Project
from driftway.definition.revision import revision
from driftway.definition.scanner import Scanner, Unit
from driftway.definition.sources import Source
from driftway.definition.unseen_calls import refuse_unseen_calls
from driftway.model.changes import ChangePoint
from driftway.model.contracts import Contract
from driftway.model.errors import DefinitionError
from driftway.model.payloads.shape_reader import ShapeReader
from driftway.model.payloads.unknown_fields import FieldFinder
from driftway.workflow import Activity, Workflow
from driftway.workflow.declare import Interface, interface_of, is_workflow

# Cached on the class. A definition refers to its class, so a weak dictionary would never free it.
_CACHE_ATTRIBUTE = "__driftway_definition__"


@dataclass(frozen=True, eq=False)
class Definition:
    """One version of one workflow's code. `define` builds it, and replay and workers read it."""

    name: str
    cls: type[Workflow]
    queue: str | None
    interface: Interface = field(repr=False)
    fingerprint: str
    """`sha256:` and 64 hex digits."""
    change_points: Mapping[str, ChangePoint]
    hazards: tuple[Hazard, ...]
    mutable_attributes: ClassAttributes | None = field(repr=False)
    """The class attributes of which each run gets its own copy."""
    reaches: tuple[Any, ...] = field(repr=False)
    """The activities and workflow classes that its code refers to."""
    covered: list[Unit] = field(repr=False)
    """The functions and classes of the project that its code can reach."""
    project: Project = field(repr=False)
    activity: Activity[..., Any] | None = field(default=None, repr=False)
    """For a plain task, the activity that it runs."""

    @cached_property
    def call_sites(self) -> CallSites:
        return CallSites(self.covered)

    @cached_property
    def field_finder(self) -> FieldFinder:
        return FieldFinder({} if self.activity else self.contract.types)

    @cached_property
    def draw_sites(self) -> DrawSites:
        return DrawSites(self.covered)

    @cached_property
    def contract(self) -> Contract:
        """What stored data and senders rely on. It can change while the fingerprint does not."""
        if self.activity is not None:
            return activity_contract(self.activity, ShapeReader()).as_task(self.name)
        return workflow_contract(self.cls, self.reaches, ShapeReader())

    @cached_property
    def lines(self) -> frozenset[int]:
        """A checksum of each line of its code, ignoring comments, formatting and indentation."""
        return frozenset().union(*(_line_checksums(unit.node) for unit in self.covered))

    @cached_property
    def revision(self) -> str:
        """A digest that changes with any edit, constant or package that could change its steps."""
        if self.activity is not None:
            return self.fingerprint
        return revision(self.fingerprint, self.covered, self.project)


def define(cls: type[Workflow]) -> Definition:
    """Scan a workflow class and cache the result. Raises `DefinitionError` if it cannot work.

    ```python
    define(ApprovePublication).change_points["validate-submission-v1"].location
    ```
    """
    return define_with(cls, {})


def define_with(cls: type[Workflow], scanners: dict[object, Scanner]) -> Definition:
    """Like `define`, but reuse `scanners`, so that helpers shared by many classes are read once."""
    if not is_workflow(cls):
        raise DefinitionError(
            f"{getattr(cls, '__qualname__', repr(cls))} is not a workflow. "
            "Pass a subclass of Workflow that has a handle() method."
        )
    definition: Definition | None = vars(cls).get(_CACHE_ATTRIBUTE)
    if definition is None or definition.cls is not cls:
        project = Project(home_of(cls))
        if project.key not in scanners:
            scanners[project.key] = Scanner(project)
        definition = _scan(cls, scanners[project.key])
        setattr(cls, _CACHE_ATTRIBUTE, definition)
    return definition


def _scan(cls: type[Workflow], scanner: Scanner) -> Definition:
    lineage = _class_and_bases(cls, scanner)
    interface = interface_of(cls)
    covered = scanner.cover(lineage)
    points = change_points(covered, interface, scanner.resolver)
    refuse_unseen_calls(covered)
    return Definition(
        name=cls.workflow_name,
        cls=cls,
        queue=cls.workflow_queue,
        interface=interface,
        fingerprint=fingerprint(lineage, covered, points.values()),
        change_points=MappingProxyType(points),
        hazards=hazards(lineage, scanner.resolver),
        reaches=_reaches(cls, covered),
        mutable_attributes=mutable_attributes(cls, covered),
        covered=covered,
        project=scanner.project,
    )


@lru_cache(maxsize=4096)  # Many workflows share the same helpers.
def _line_checksums(node: ast.AST) -> frozenset[int]:
    return frozenset(zlib.crc32(line.strip().encode()) for line in ast.unparse(node).splitlines())


def _reaches(cls: type[Workflow], covered: list[Unit]) -> tuple[Any, ...]:
    found: dict[int, Any] = {}
    for unit in covered:
        # A base class is not a workflow that this one starts.
        bases = getattr(unit.node, "bases", ())
        named = (reference.reach for reference in unit.references if reference.node not in bases)
        found |= {id(item): item for reach in (unit.members, *named) for item in reach.served}
    for base in cls.__mro__:
        if getattr(base, "workflow_name", None) == cls.workflow_name:
            found.pop(id(base), None)
    return tuple(found.values())


def _class_and_bases(cls: type, scanner: Scanner) -> list[Unit]:
    lineage: list[Unit] = []
    for base in cls.__mro__:
        if base is cls or scanner.owns(base):
            units = scanner.class_units(base)
            # A base that was made by a call, such as `namedtuple`, has no statement to hash.
            if not units and (base is cls or not Source.of(home_of(base)).text):
                raise DefinitionError(
                    f"{base.__module__}.{base.__qualname__} has no source to fingerprint. Write it "
                    "as a class statement in a .py file, and ship that file with the worker."
                )
            lineage += units
    return lineage
