"""An application's syntax tree, with the look-ups and changes that the kinds of edit share."""

import ast
import random
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Function = ast.FunctionDef | ast.AsyncFunctionDef
HANDLERS = ("signal", "update", "query")


class NoSiteError(Exception):
    """The application has nothing that this kind of edit could change."""


class Slot(NamedTuple):
    """A position in a list of statements of workflow code."""

    function: Function
    block: list[ast.stmt]
    index: int

    @property
    def statement(self) -> ast.stmt:
        return self.block[self.index]

    def insert(self, code: str) -> None:
        self.block[self.index : self.index] = statements(code)

    def replace(self, code: str, count: int = 1) -> None:
        self.block[self.index : self.index + count] = statements(code)


def statements(code: str) -> list[ast.stmt]:
    return ast.parse(code).body


def expression(code: str) -> ast.expr:
    return ast.parse(code, mode="eval").body


def nodes(root: ast.AST, kind: type[T]) -> list[T]:
    return [node for node in ast.walk(root) if isinstance(node, kind)]


def decorator_of(function: Function) -> str:
    return ast.unparse(function.decorator_list[0]).split("(")[0] if function.decorator_list else ""


def parameters(function: Function) -> list[ast.arg]:
    return [parameter for parameter in function.args.args if parameter.arg != "self"]


def fields(cls: ast.ClassDef) -> list[ast.AnnAssign]:
    return [node for node in cls.body if isinstance(node, ast.AnnAssign)]


def blocks(root: ast.AST) -> Iterator[list[ast.stmt]]:
    for node in ast.walk(root):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(node, name, None), list) and block:
                yield block


class Source:
    """One application while it is being edited. Every choice comes from `draw`."""

    def __init__(self, text: str, draw: random.Random) -> None:
        self.tree = ast.parse(text)
        self.draw = draw
        self.renames: dict[str, str] = {}
        """The names that outsiders use and that the edit has changed, with their new names."""

    def pick(self, options: Iterable[T]) -> T:
        if not (listed := list(options)):
            raise NoSiteError
        return self.draw.choice(listed)

    def _classes(self, mark: Callable[[str], bool]) -> list[ast.ClassDef]:
        return [
            cls
            for cls in nodes(self.tree, ast.ClassDef)
            if any(mark(ast.unparse(node)) for node in (*cls.bases, *cls.decorator_list))
        ]

    def workflows(self) -> list[ast.ClassDef]:
        return self._classes(lambda mark: mark == "Workflow")

    def models(self) -> list[ast.ClassDef]:
        return self._classes(lambda mark: mark in ("dataclass", "BaseModel"))

    def enums(self) -> list[ast.ClassDef]:
        return self._classes(lambda mark: mark.endswith("Enum"))

    def activities(self) -> list[Function]:
        return [f for f in nodes(self.tree, Function) if decorator_of(f) == "activity"]

    def methods(self) -> list[Function]:
        return [method for cls in self.workflows() for method in nodes(cls, Function)]

    def handlers(self) -> list[Function]:
        return [method for method in self.methods() if decorator_of(method) in HANDLERS]

    def bodies(self) -> list[Function]:
        return [method for method in self.methods() if method.name == "handle"]

    def receivers(self) -> list[Function]:
        """Return every function whose arguments are stored."""
        return [*self.bodies(), *self.handlers(), *self.activities()]

    def validators(self, handler: Function) -> list[Function]:
        return [m for m in self.methods() if decorator_of(m) == f"{handler.name}.validator"]

    def constants(self, kind: type[ast.expr]) -> list[ast.Assign]:
        return [n for n in self.tree.body if isinstance(n, ast.Assign) and type(n.value) is kind]

    def slots(self, functions: Iterable[Function] | None = None) -> list[Slot]:
        """Return the position of each statement in these functions, or in every `handle`."""
        return [
            Slot(function, block, index)
            for function in (self.bodies() if functions is None else functions)
            for block in blocks(function)
            for index in range(len(block))
        ]

    def steps(self) -> list[Slot]:
        """Return the statements that only await an activity or a sleep."""
        names = {"sleep", *(activity.name for activity in self.activities())}
        return [
            slot
            for slot in self.slots()
            if isinstance(slot.statement, ast.Expr)
            and isinstance(slot.statement.value, ast.Await)
            and ast.unparse(slot.statement.value.value.func) in names
        ]

    def calls(self, name: str) -> list[ast.Call]:
        return [call for call in nodes(self.tree, ast.Call) if ast.unparse(call.func) == name]

    def argument_lists(self, function: Function) -> list[tuple[ast.Call, int]]:
        """Return the application's own calls of a function, and where its arguments begin."""
        if function.name != "handle":
            undos = [c for c in self.calls("saga.undo") if c.args[0].id == function.name]
            return [(call, 0) for call in self.calls(function.name)] + [(c, 1) for c in undos]
        [owner] = [cls for cls in self.workflows() if function in cls.body]
        children = [(call, 1) for call in self.calls("child") if call.args[0].id == owner.name]
        return children + [(c, 0) for c in self.calls("continue_as_new") if c in ast.walk(owner)]

    def use(self, module: str, name: str) -> None:
        """Import a name, unless the application already does."""
        if name not in [alias.name for alias in nodes(self.tree, ast.alias)]:
            line = f"import {name}" if module == name else f"from {module} import {name}"
            self.tree.body[1:1] = statements(line)

    def define(self, code: str) -> None:
        """Add top-level code just before the first workflow."""
        at = self.tree.body.index(self.workflows()[0])
        self.tree.body[at:at] = statements(code)

    def rename(self, root: ast.AST, old: str, new: str) -> None:
        """Rename a variable, a parameter, a function or a class, everywhere under `root`."""
        for node in ast.walk(root):
            for attribute in ("id", "name", "arg"):
                if getattr(node, attribute, None) == old and not isinstance(node, ast.keyword):
                    setattr(node, attribute, new)

    def rename_attribute(self, old: str, new: str, *, of_self: bool) -> None:
        for node in nodes(self.tree, ast.Attribute):
            if node.attr == old and (ast.unparse(node.value) == "self") == of_self:
                node.attr = new

    def text(self) -> str:
        return ast.unparse(ast.fix_missing_locations(self.tree)) + "\n"


def without_patches(text: str) -> str:
    """Return the application as it was before its patches, other than those for runs in flight."""

    class Unpatch(ast.NodeTransformer):
        def visit_Call(self, call: ast.Call) -> ast.AST:
            if ast.unparse(call.func) == "patched" and not call.keywords:
                return ast.Constant(False)
            return self.generic_visit(call)

    return ast.unparse(Unpatch().visit(ast.parse(text)))
