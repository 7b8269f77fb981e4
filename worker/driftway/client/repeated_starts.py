"""Recognise a start that is sent again with the same `message_id`."""

from msgspec.structs import replace

from driftway.client.errors import MessageIdConflictError
from driftway.client.messages import message_id_of
from driftway.model.errors import UsageError
from driftway.store.database import Database
from driftway.store.writes import runs
from driftway.store.writes.runs import NewRun


def with_receipt(new: NewRun, message_id: str) -> NewRun:
    """Have the start record its message id. Postgres then refuses a second start that has it."""
    if new.workflow_id == new.id:
        raise UsageError("A start with a message_id needs the id of its run too: id=...")
    return replace(new, message_id=message_id_of(message_id), handler=f"start {new.type}")


async def first_run(database: Database, new: NewRun) -> str | None:
    """Return the run that an earlier start with this workflow id and message id created."""
    if (receipt := await runs.start_receipt(database, new)) is None:
        return None
    run, handler = receipt
    if handler != new.handler:
        raise MessageIdConflictError(
            f"Run {new.workflow_id} already had a call with the id {new.message_id!r} ({handler}), "
            f"so this one ({new.handler}) was refused. Give each call its own message_id."
        )
    return run
