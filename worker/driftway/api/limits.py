"""The limits that the HTTP API adds to the engine's. docs/http-api.md lists them for users."""

from typing import Final

from driftway.model.limits import MIB, PAYLOAD_BYTES

BODY_BYTES: Final = PAYLOAD_BYTES + 4 * MIB
"""A request's body. It has room for the largest payload, as compact JSON."""

SMALL_BODY_BYTES: Final = 4 * MIB
"""A process handles only one request at a time whose body is larger, to bound its memory."""

LARGE_BODY_SECONDS: Final = 300
"""How long a larger body may take to arrive, since other large ones wait for it."""

ARGUMENTS: Final = 1000
"""The arguments of one call."""

BATCH_STARTS: Final = 1000
"""The starts in one batch."""

WAIT_SECONDS: Final = 60
"""How long one request may wait for a result, an update or a query."""

PAGE_ITEMS: Final = 1000
"""The items of one page, or of each list in a run's description."""
