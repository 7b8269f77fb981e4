"""Every limit that Driftway enforces. docs/reference.md lists them for users."""

from typing import Final

MIB: Final = 1024 * 1024

PAYLOAD_BYTES: Final = 256 * MIB
"""The size of one result, or of all the arguments of one call, as JSON."""

INLINE_BYTES: Final = 2 * MIB
"""The largest payload that is stored inside a row. It also limits what can never be a blob: saved
heartbeat progress, and an error's details."""

BLOB_BYTES: Final = 64 * 1024
"""A larger payload is kept out of history rows, unless it is a result that a client awaits."""

PAYLOAD_DEPTH: Final = 128
"""The nesting depth of a payload.

It is far below Python's recursion limit, where the room left depends on the caller's stack: one
process could then store a value that another cannot read.
"""

UNION_DEPTH: Final = 50
"""The nesting depth of unions of classes. Reading each level takes about eight stack frames."""

TURN_BYTES: Final = 256 * MIB
"""The size of all the events of one turn. Postgres refuses a statement of over 1 GiB."""

TURN_BLOB_BYTES: Final = 1024 * MIB
"""The size of all the payloads of one turn that are stored as blobs."""

NAME_LENGTH: Final = 255
"""The characters in an id, or in the name of a type, queue, compatibility marker or handler."""

HEADER_BYTES: Final = 16_384
"""The size of all the headers of one run, as JSON. Each of its activities carries a copy."""

ERROR_TEXT: Final = 16_000
"""Characters kept of an error's message, and of its traceback."""

TURN_CALLBACKS: Final = 2_000_000
"""The event loop callbacks in one turn. This stops code that spins on `sleep(0)`."""

TURN_SECONDS: Final = 10
"""How long workflow code may run without waiting, in one turn."""

DURATION_SECONDS: Final = 1000 * 366 * 86400
"""The longest timer or timeout, so that every due time fits a timestamp."""

UNREAD_MESSAGES: Final = 100_000
"""The inbox size at which a run refuses signals and updates. A cancel is always accepted."""

HANDLER_WAIT_SECONDS: Final = 600
"""How long a run waits for a build that has a signal's handler, before it sets the signal aside."""

HISTORY_EVENTS: Final = 200_000
"""The events in one run's history, enough for 100,000 activities. A cancelled run may exceed it."""

LONG_HISTORY_BYTES: Final = 32 * MIB
"""The size of a run's history after its first turn, at which `history_is_long` becomes true."""

HISTORY_WARNING: Final = 20_000
"""Workers warn each time a run's history has grown by this many events."""

PRIORITY: Final = 100
"""A priority is from minus this to this."""

KEY_WEIGHT: Final = 1000
"""The highest weight that a limit key can be given."""

QUEUE_LIMIT: Final = 1_000_000_000
"""The highest concurrency, rate or limit per key that a queue can be given."""

PENDING_STEPS: Final = 50_000
"""Activities and children that one run has open at once."""

ATTRIBUTES: Final = 100
"""The search attributes of one run. `NAME_LENGTH` limits their names and string values."""

SELECTED_RUNS: Final = 100_000
"""The runs that one filter can select to cancel, signal or repair."""

SCHEDULE_NAME_LENGTH: Final = 200
"""The characters in a schedule's name, so that the ids of its runs fit `NAME_LENGTH`."""

STREAM_ITEM_BYTES: Final = MIB
"""The size of one emitted value, as JSON."""

STREAM_BYTES: Final = 1024 * MIB
"""The size of a run's stream at which its activities can emit no more."""

UNSTORED_ITEM_BYTES: Final = 64 * MIB
"""What one turn, or an async activity that does not pause, can emit before any of it is stored."""

STACK_TASKS: Final = 200
"""The most tasks that a run's stack lists."""

MODEL_RETRY_AFTER_SECONDS: Final = 3600
"""The longest that a model provider's `Retry-After` delays the next attempt at a request."""
