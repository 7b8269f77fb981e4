"""Reads a method's bytecode, to learn which attributes of `self` it could change.

This only saves time: a query that reads one small attribute need not snapshot a large one.
"""

import dis
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from types import CodeType, FunctionType

_CONTAINERS = frozenset((list, tuple, dict, set, frozenset, deque))
_TRUTH_TESTS = ("TO_BOOL", "UNARY_NOT", "_IF_TRUE", "_IF_FALSE")


def attributes_at_risk(instance: object, method: Callable[..., object]) -> list[object] | None:
    """Return the values of the attributes that the method could change, or None for all."""
    uses = _attribute_uses(type(instance), method)  # type: ignore[arg-type]
    if uses is None:
        return None
    values = getattr(instance, "__dict__", {})
    return [
        values.get(name)
        for name, only_measured in uses.items()
        if not (only_measured and type(values.get(name)) in _CONTAINERS)
    ]


@lru_cache(maxsize=1024)
def _attribute_uses(cls: type, handler: Callable[..., object]) -> Mapping[str, bool] | None:
    """Map each attribute that is used to whether every use is `len()`, `in` or a truth test."""
    uses: dict[str, bool] = {}
    pending: list[object] = [handler]
    while pending:
        method = pending.pop()
        if not isinstance(method, FunctionType) or not method.__code__.co_argcount:
            return None
        own_len = "len" in method.__globals__
        for name, only_measured in _uses_in(method.__code__, method.__code__.co_varnames[0]):
            if name is None or name.startswith("__"):
                return None
            if name not in uses:
                member = inspect.getattr_static(cls, name, None)
                if hasattr(type(member), "__get__"):
                    pending.append(member.fget if type(member) is property else member)
            uses[name] = uses.get(name, True) and only_measured and not own_len
    return None if hasattr(cls, "__getattr__") else uses


def _uses_in(code: CodeType, variable: str) -> Iterator[tuple[str | None, bool]]:
    """Yield the name in each `variable.name`, and None for any other use of the variable."""
    if not {"super", "locals", "vars"}.isdisjoint(code.co_names):
        yield None, False
    instructions = list(dis.get_instructions(code))
    for index, this in enumerate(instructions):
        # Since Python 3.13, one instruction may load two variables.
        loaded = this.argval if type(this.argval) is tuple else (this.argval,)
        if ("LOAD_FAST" in this.opname or this.opname == "LOAD_DEREF") and variable in loaded:
            access = instructions[index + 1]
            if variable in loaded[:-1] or access.opname not in ("LOAD_ATTR", "LOAD_METHOD"):
                yield None, False
            else:
                alone = len(loaded) == 1 and not this.is_jump_target
                before = instructions[index - 1] if alone else this
                yield access.argval, _only_measures(before, instructions[index + 2])
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _uses_in(constant, variable)


def _only_measures(before: dis.Instruction, after: dis.Instruction) -> bool:
    """Whether the value that is loaded between these instructions is only measured."""
    if after.opname in ("PRECALL", "CALL"):
        return after.arg == 1 and (before.opname, before.argval) == ("LOAD_GLOBAL", "len")
    return after.opname == "CONTAINS_OP" or after.opname.endswith(_TRUTH_TESTS)
