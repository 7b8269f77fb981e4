"""The filter options that `dw workflow:list` and `dw batch:*` share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from driftway.client.attribute_filters import parse_attribute_filter
from driftway.model.status import STATUSES


def _options(
    *,
    status: Annotated[str | None, Option(metavar="NAME", help=f"{', '.join(STATUSES)}.")] = None,
    type: Annotated[str | None, Option(metavar="NAME", help="Runs of this workflow.")] = None,
    queue: Annotated[str | None, Option(metavar="NAME", help="Runs on this queue.")] = None,
    compatibility: Annotated[
        str | None, Option(metavar="MARKER", help="Runs of this build.")
    ] = None,
    id: Annotated[str | None, Option("--id", metavar="ID", help="Runs that had this id.")] = None,
    id_prefix: Annotated[
        str | None, Option(metavar="TEXT", help="Runs whose id begins with this.")
    ] = None,
    change: Annotated[
        str | None, Option(metavar="ID", help="Runs that recorded a version of this change.")
    ] = None,
    version: Annotated[
        int | None,
        Option(metavar="N", help="With --change: the version, or -1 if none is recorded."),
    ] = None,
    attribute: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A search attribute; also <, <=, > or >=. Repeatable."),
    ] = None,
) -> None: ...


def filtered(command: Callable[..., None]) -> Callable[..., None]:
    """Add the filter options to a command, which receives them as a dict in its first parameter."""
    shared = inspect.signature(_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def call(**given: Any) -> None:
        criteria = {name: given.pop(name) for name in shared}
        criteria["attributes"] = parse_attribute_filter(criteria.pop("attribute") or ())
        command(criteria, **given)

    parameters = [*shared.values(), *(p.replace(kind=p.KEYWORD_ONLY) for p in own)]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
