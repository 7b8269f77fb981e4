"""Whether a process with no payload codec may write payloads to the namespace."""

from driftway.model.admin import PlaintextPolicy
from driftway.store.database import Database

_POLICY = "SELECT policy FROM driftway.plaintext"
_SET_POLICY = """
UPDATE driftway.plaintext SET policy = CASE
    WHEN $1 = 'auto' AND EXISTS (SELECT FROM driftway.workers WHERE has_codec) THEN 'refuse'
    ELSE $1 END
"""


async def check(database: Database) -> None:
    """Raise `SealedError` if this process needs a codec and has none."""
    if database.envelope.codec is None:
        await database.fetch("SELECT", payloads=True)


async def policy(database: Database) -> PlaintextPolicy:
    found: PlaintextPolicy = (await database.fetch(_POLICY))[0][0]
    return found


async def set_policy(database: Database, wanted: PlaintextPolicy) -> None:
    await database.fetch(_SET_POLICY, wanted)
