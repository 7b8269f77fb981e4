"""Activities that are methods: find the instance among the resources that a lifespan yields."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from driftway.model.errors import DefinitionError
from driftway.workflow.attempt import current_activity
from driftway.workflow.functions import is_async


def takes_self(fn: Callable[..., Any]) -> bool:
    """Return whether a function in a class body is a method, and not merely kept there."""
    return next(iter(inspect.signature(fn).parameters), None) == "self"


def instance_in(deps: object, owner: type, activity: str) -> object:
    """Return the one instance of `owner` that is `deps`, or is one of its fields or items."""
    if isinstance(deps, owner):
        return deps
    members = [*getattr(deps, "__dict__", {}).values()]
    members += [getattr(deps, slot, None) for slot in getattr(type(deps), "__slots__", ())]
    if isinstance(deps, Mapping | tuple | list):
        members += deps.values() if isinstance(deps, Mapping) else deps
    found = {id(member): member for member in members if isinstance(member, owner)}
    if len(found) != 1:
        raise DefinitionError(
            f"The activity {activity} is a method of {owner.__name__}, so the worker needs one "
            f"instance of that class, and it has {len(found) or 'none'}. Create one in the app's "
            "module, pass its method to Worker(...), or yield one from the app's @lifespan."
        )
    return found.popitem()[1]


def bound_to_deps(fn: Callable[..., Any], owner: type, activity: str) -> Callable[..., Any]:
    """Return a function that calls the method on the running activity's instance of `owner`."""

    def call(*args: Any, **keywords: Any) -> Any:
        instance = instance_in(current_activity().deps, owner, activity)
        # By name, so that a subclass or a test double can override the method.
        method = getattr(instance, fn.__name__)
        return getattr(method, "fn", method)(*args, **keywords)

    async def call_async(*args: Any, **keywords: Any) -> Any:
        return await call(*args, **keywords)

    return functools.wraps(fn)(call_async if is_async(fn) else call)
