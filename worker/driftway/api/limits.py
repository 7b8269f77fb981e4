"""The limits that the HTTP API adds to the engine's. docs/http-api.md lists them for users."""

from typing import Final

from driftway.model.limits import INLINE_BYTES

BODY_BYTES: Final = 2 * INLINE_BYTES
"""A request's body. It has room for a whole payload with indentation, or for two compact ones."""

ARGUMENTS: Final = 1000
"""The arguments of one call."""

BATCH_STARTS: Final = 1000
"""The starts in one batch."""

WAIT_SECONDS: Final = 60
"""How long one request may wait for a result, an update or a query."""

PAGE_ITEMS: Final = 1000
"""The items of one page, or of each list in a run's description."""
