"""Turns an error in workflow code into the `Block` that operators see."""

from driftway.definition import Definition
from driftway.model.errors import DriftwayError
from driftway.model.failures import is_failure, message_of, traceback_of
from driftway.model.status import Block
from driftway.replay.stack import locate


class Blocked(DriftwayError):
    """This build cannot advance the run. The caller must not commit any part of the turn."""

    def __init__(self, block: Block) -> None:
        super().__init__(str(block))
        self.block = block


def bug_in(error: BaseException) -> BaseException:
    """Return the first member of an exception group that is not a failure, or else the error."""
    while isinstance(error, BaseExceptionGroup) and not is_failure(error):
        error = next(member for member in error.exceptions if not is_failure(member))
    return error


def block_for(error: BaseException, definition: Definition, body: object) -> Block:
    """Describe an error. `body` is the run's main coroutine, if it has started."""
    error = bug_in(error)
    message, trace = message_of(error), ""
    if not isinstance(error, DriftwayError) and error.__traceback__ is not None:
        trace = traceback_of(error)
        message = (
            f"{message.rstrip('.') or 'It was raised in workflow code'}. "
            "Fix the code, or raise ApplicationError to fail the run on purpose."
        )
    location = locate(error, definition, body)
    return Block(type(error).__name__, message, location, definition.fingerprint, trace)
