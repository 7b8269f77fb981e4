"""Every stated limit. docs/reference.md lists them for users."""

from typing import Final

MIB: Final = 1024 * 1024

PAYLOAD_BYTES: Final = 2 * MIB
"""One result, or all the arguments of one call, as JSON."""

PAYLOAD_DEPTH: Final = 128
"""Lists, dicts and objects inside one another. Far below Python's own limit, which moves with
the depth of the caller's stack: what one process stored, another could fail to read."""

UNION_DEPTH: Final = 50
"""Unions of classes inside one another, each of which takes about eight frames to read."""

TURN_BYTES: Final = 256 * MIB
"""All the events of one turn. Postgres refuses a statement of over 1 GiB."""

NAME_LENGTH: Final = 255
"""Ids, and the names of types, queues, markers and handlers, in characters."""

HEADER_BYTES: Final = 16_384
"""All the headers of one run, as JSON. Each of its activities carries a copy."""

ERROR_TEXT: Final = 16_000
"""Characters kept of an error's message, and of its traceback."""

TURN_CALLBACKS: Final = 2_000_000
"""Steps of the event loop in one turn: it stops code that spins on `sleep(0)`."""

TURN_SECONDS: Final = 10
"""How long workflow code may hold the process in one turn."""

DURATION_SECONDS: Final = 1000 * 366 * 86400
"""The longest timer or timeout, so that every due time fits a timestamp."""

UNREAD_MESSAGES: Final = 100_000
"""Entries in one run's inbox beyond which signals and updates are refused. A cancel never is."""

HISTORY_EVENTS: Final = 200_000
"""In one run's history, which is 100,000 activities. A run that is cancelled may go on."""

HISTORY_WARNING: Final = 20_000
"""Workers warn each time a run's history has grown by this many events."""

QUEUE_LIMIT: Final = 1_000_000_000
"""The highest concurrency, rate or limit per key that a queue can be given."""

PENDING_STEPS: Final = 50_000
"""Activities and children that one run has open at once."""

ATTRIBUTES: Final = 100
"""Search attributes of one run. Their names and texts are as long as any other name."""

SELECTED_RUNS: Final = 100_000
"""Runs that are cancelled, signalled or repaired by one filter."""

SCHEDULE_NAME_LENGTH: Final = 200
"""In characters, so that the ids of its runs are within `NAME_LENGTH`."""
