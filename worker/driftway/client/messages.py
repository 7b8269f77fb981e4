"""Encode a call to a handler, and put a signal, an update or a cancel in a run's inbox."""

from collections.abc import Sequence
from typing import (
    assert_never,
)

from msgspec import Raw
from msgspec.structs import replace

from driftway.client import errors
from driftway.client.connector import Connector
from driftway.client.known_builds import Outgoing
from driftway.model import events as e
from driftway.model.errors import PayloadError
from driftway.model.ids import new_id
from driftway.model.limits import UNREAD_MESSAGES
from driftway.model.names import check_name
from driftway.model.payloads.serializer import encode_untyped_args
from driftway.model.payloads.signatures import Signature
from driftway.store.drivers import ExternalConnection
from driftway.store.writes import runs
from driftway.store.writes.action_log import NewEntry
from driftway.store.writes.runs import (
    MessageAccepted,
    MessageIdConflict,
    MessageRefused,
)
from driftway.workflow.declare import handler_of, interface_of


def encode_args(name: str, signature: Signature | None, args: Sequence[object]) -> Raw:
    """Encode arguments as JSON, checking them against the signature if there is one."""
    return encode_untyped_args(args, name) if signature is None else signature.encode(args)


def encode_signal(handler: object, args: Sequence[object]) -> tuple[str, Raw]:
    """Return a signal's name, and its arguments as JSON."""
    name, signature = handler_of(handler, "signal")
    return name, encode_args(name, signature, args)


def class_accepts(workflow: object, signal: str, args: Raw) -> bool:
    """Whether the sender's own workflow class, which no worker need have loaded, takes a signal."""
    if isinstance(workflow, str):
        return False
    handler = interface_of(workflow).handlers.get(("signal", signal))
    if handler is None:
        return False
    try:
        handler.signature.decode(args)
    except PayloadError:
        return False
    return True


def message_id_of(given: str | None) -> str:
    return new_id() if given is None else check_name(given, "message id")


async def send_message(
    connector: Connector,
    workflow_id: str,
    chain: str | None,
    message: e.Message,
    *,
    watcher: str | None = None,
    transaction: "ExternalConnection | None" = None,
    may_start: bool = False,
    by_name: bool = False,
    entry: NewEntry | None = None,
) -> MessageAccepted:
    """Add the message to the inbox of `chain`, or of the workflow id's latest run.

    `watcher` is the client to which the reply is pushed. With `transaction`, the message is sent
    only if the caller commits. `may_start` is set by signal-with-start. `by_name` says that
    the sender does not hold the handler, so the message is checked against the known builds.
    `entry` is logged if the message is accepted.
    """
    if isinstance(message, e.CancelRequested):
        id = new_id() if entry is None else f"cancel\n{entry.request_id}"
    else:
        id = message.id
    inbox_limit = None if type(message) is e.CancelRequested else UNREAD_MESSAGES
    body = await connector.connection().write(message)
    handler = runs.handler_label(message)
    has_payload = type(message) is not e.CancelRequested or bool(message.reason)
    new = runs.NewMessage(
        workflow_id, chain, id, body, watcher, inbox_limit, handler, may_start, has_payload
    )
    if entry is not None:
        new = replace(new, log_entry=entry.to_json(connector.settings.envelope))
    to_check = message if by_name and not isinstance(message, e.CancelRequested) else None
    result = await connector.connection().send(Outgoing(new, to_check), transaction)
    match result:
        case MessageAccepted():
            return result
        case MessageRefused.RUN_NOT_FOUND:
            raise errors.not_found(workflow_id)
        case MessageRefused.RUN_CLOSED | MessageRefused.RUN_CLOSING:
            raise errors.closed(workflow_id)
        case MessageIdConflict(earlier):
            raise errors.MessageIdConflictError(
                f"Run {workflow_id} already had a message with the id {id!r} ({earlier}), so "
                f"this one ({handler}) was not sent. Give each message its own message_id."
            )
        case MessageRefused.INBOX_FULL:
            raise errors.InboxFullError(
                f"Run {workflow_id} has {UNREAD_MESSAGES:,} unread messages, which is the limit. "
                "Start or repair a worker for it, then send this one again."
            )
        case _:
            assert_never(result)
