"""The filter options that `dw workflow:list` and `dw batch:*` share."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from driftway.client.attribute_filters import parse_attribute_filter
from driftway.client.filters import ACTIVITY_STATES
from driftway.model.durations import moment_in
from driftway.model.status import STATUSES


def _options(
    *,
    status: Annotated[str | None, Option(metavar="NAME", help=f"{', '.join(STATUSES)}.")] = None,
    type: Annotated[str | None, Option(metavar="NAME", help="Runs of this workflow.")] = None,
    queue: Annotated[str | None, Option(metavar="NAME", help="Runs on this queue.")] = None,
    compatibility: Annotated[
        str | None, Option(metavar="MARKER", help="Runs of this build; - for none.")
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
    reached: Annotated[
        str | None, Option(metavar="ANSWER", help="With --change: yes, no or unknown.")
    ] = None,
    attribute: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A search attribute; also <, <=, > or >=. Repeatable."),
    ] = None,
    open: Annotated[bool, Option("--open", help="Runs that have not closed.")] = False,
    paused: Annotated[bool, Option("--paused", help="Runs that are paused.")] = False,
    fingerprint: Annotated[
        str | None, Option(metavar="HASH", help="Runs of this definition; - for no turn yet.")
    ] = None,
    started_after: Annotated[
        str | None, Option(metavar="TIME", help="Such as 2031-05-01T07:00Z.")
    ] = None,
    activity: Annotated[
        str | None, Option(metavar="NAME", help="Runs in which this activity is unfinished.")
    ] = None,
    activity_queue: Annotated[
        str | None, Option(metavar="NAME", help="Runs with an unfinished activity on this queue.")
    ] = None,
    activity_state: Annotated[
        str | None, Option(metavar="STATE", help=f"{', '.join(ACTIVITY_STATES)}.")
    ] = None,
    backlog: Annotated[
        bool, Option("--backlog", help="Runs with a due turn or activity that no worker has taken.")
    ] = False,
    unserved: Annotated[
        bool, Option("--unserved", help="Runs with work that no live worker can take.")
    ] = False,
) -> None: ...


def filtered(command: Callable[..., None]) -> Callable[..., None]:
    """Add the filter options to a command, which receives them as a dict in its first parameter."""
    shared = inspect.signature(_options).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def call(**given: Any) -> None:
        criteria = {name: given.pop(name) for name in shared}
        criteria["attributes"] = parse_attribute_filter(criteria.pop("attribute") or ())
        if (after := criteria["started_after"]) is not None:
            criteria["started_after"] = moment_in(after)
        command(criteria, **given)

    parameters = [*shared.values(), *(p.replace(kind=p.KEYWORD_ONLY) for p in own)]
    vars(call)["__signature__"] = inspect.Signature(parameters)
    call.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call
