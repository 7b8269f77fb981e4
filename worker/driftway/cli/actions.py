"""Operators' actions as commands. Each is declared once, for one run and for `dw batch:*`."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, Final, NamedTuple

import typer
from typer import Argument, Option

from driftway.cli import arguments, output
from driftway.cli.client_runner import with_client
from driftway.cli.options import Args, AsJson, Operator, Reason, RequestId
from driftway.client import ActionResult, UsageError
from driftway.client.actions.methods import Actions
from driftway.model.failures import ApplicationError
from driftway.model.names import check_name
from driftway.model.payloads.serializer import decode_shown

Call = Callable[[Actions[Any]], Awaitable[Any]]

Step = Annotated[str, Argument(metavar="STEP", help="The step's number, or the activity's name.")]
Message = Annotated[
    str | None,
    Argument(metavar="[MESSAGE]", help="A message id or a handler's name, if there are several."),
]


def _pause(reason: Reason = "") -> Call:
    """Hold a run. It takes no turn and starts no attempt, but still accepts messages."""
    return lambda target: target.pause(reason.strip())


def _resume(reason: Reason = "") -> Call:
    """Let a paused run go on."""
    return lambda target: target.resume(reason.strip())


def _retry(
    step: Annotated[
        str | None, Option("--step", metavar="STEP", help="Go on from this failed step instead.")
    ] = None,
    reason: Reason = "",
) -> Call:
    """Take a failed run on from the step that failed. No finished step is repeated."""
    return lambda target: target.retry(reason.strip(), step=step)


def _reset(
    turn: Annotated[int, Option(metavar="N", help="The last turn to keep, or 0 to begin again.")],
    reason: Reason = "",
) -> Call:
    """Start a new run from an earlier turn, and deliver the later signals again."""
    return lambda target: target.reset(turn, reason.strip())


def _retry_step(
    step: Step,
    args: Args = None,
    kwargs: Annotated[
        str | None, Option(metavar="JSON", help="Other keyword arguments, as one object.")
    ] = None,
    reason: Reason = "",
) -> Call:
    """Try a waiting or quarantined activity now, with other arguments if you give any."""
    values = arguments.read_all(args) if args else None
    named = None if kwargs is None else decode_shown(arguments.read_all([kwargs])[0])
    if not isinstance(named, dict | None):
        raise UsageError('--kwargs takes a JSON object, such as {"copies": 2}.')
    return lambda target: target.retry_step(step, args=values, kwargs=named, reason=reason.strip())


def _complete_step(
    step: Step,
    result: Annotated[
        str | None, Argument(metavar="[JSON]", help="Inline, @path, or - for standard input.")
    ] = None,
    reason: Reason = "",
) -> Call:
    """Give the result of a waiting or quarantined activity, in place of running it."""
    value = None if result is None else arguments.read_all([result])[0]
    return lambda target: target.complete_step(step, value, reason=reason.strip())


def _fail_step(
    step: Step,
    message: Annotated[str, Argument(metavar="[MESSAGE]")] = "An operator failed the step.",
    error_type: Annotated[
        str, Option(metavar="NAME", help="What the workflow sees as error.cause.type.")
    ] = ApplicationError.__name__,
    reason: Reason = "",
) -> Call:
    """Fail a waiting or quarantined activity. It is not retried."""
    error = ApplicationError(message, type=check_name(error_type, "error type"))
    return lambda target: target.fail_step(step, error, reason=reason.strip())


def _set_aside(message: Message = None, reason: Reason = "") -> Call:
    """Let a blocked or paused run go on without a message, by default the one that blocks it."""
    return lambda target: target.set_aside_message(message, reason=reason.strip())


def _restore(message: Message = None, reason: Reason = "") -> Call:
    """Deliver a signal that an operator set aside."""
    return lambda target: target.restore_message(message, reason=reason.strip())


def _discard(message: Message = None, reason: Reason = "") -> Call:
    """Drop a signal that was set aside, so that it is never delivered."""
    return lambda target: target.discard_message(message, reason=reason.strip())


class Command(NamedTuple):
    group: str
    name: str
    prepare: Callable[..., Callable[[Any], Awaitable[Any]]]
    """Its parameters and its docstring are the command's own."""
    verb: str
    """Completes "This would ... 3 runs"."""
    default_filter: dict[str, Any] = {}  # noqa: RUF012

    @property
    def batch_name(self) -> str:
        return f"batch:{self.name if self.group == 'workflow' else f'{self.group}-{self.name}'}"


COMMANDS: Final = (
    Command("workflow", "pause", _pause, "pause"),
    Command("workflow", "resume", _resume, "resume", {"paused": True}),
    Command("workflow", "retry", _retry, "retry", {"status": "failed"}),
    Command("workflow", "reset", _reset, "reset"),
    Command("step", "retry", _retry_step, "retry the step in"),
    Command("step", "complete", _complete_step, "complete the step in"),
    Command("step", "fail", _fail_step, "fail the step in"),
    Command("message", "set-aside", _set_aside, "set a message aside in"),
    Command("message", "restore", _restore, "restore a signal in"),
    Command("message", "discard", _discard, "discard a signal in"),
)


def with_own_parameters(command: Command, run: Callable[..., None]) -> Callable[..., None]:
    """Give `run` the command's parameters after its first one, in place of its `**own`."""
    first, *shared, _ = inspect.signature(run).parameters.values()
    own = inspect.signature(command.prepare).parameters.values()
    parameters = [first, *own, *shared]
    vars(run)["__signature__"] = inspect.Signature(parameters)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _for_one_run(command: Command) -> Callable[..., None]:
    def run(
        id: Annotated[str, Argument(metavar="ID", help="The workflow id.")],
        operator: Operator = None,
        request_id: RequestId = None,
        as_json: AsJson = False,
        **own: Any,
    ) -> None:
        call = command.prepare(**own)
        result: ActionResult = with_client(
            lambda client: call(client.run(id).acting_as(operator, request_id=request_id))
        )
        again = " That was done earlier, under this request id." if result.repeated else ""
        turn = {"turn": own["turn"]} if "turn" in own else {}
        facts = {"summary": result.summary, "undone": result.undone, "repeated": result.repeated}
        output.confirm(as_json, f"{id}: {result.summary}{again}", id=id, **turn, **facts)

    run.__doc__ = (
        f"{command.prepare.__doc__}\n\n"
        f"For all the runs that match a filter, use `dw {command.batch_name}`."
    )
    return with_own_parameters(command, run)


def add_group(commands: typer.Typer, group: str) -> None:
    """Add the group's commands that act on one run."""
    for command in COMMANDS:
        if command.group == group:
            commands.command(f"{group}:{command.name}")(_for_one_run(command))
