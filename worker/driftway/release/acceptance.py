"""Accepting findings: reading the ids that an operator gives, and logging who gave them."""

import re
from collections.abc import Iterable

from driftway.model.errors import UsageError
from driftway.model.names import listed
from driftway.release.findings import ID_LENGTH, Finding
from driftway.store.database import Database
from driftway.store.writes import rollouts


def parse_ids(given: Iterable[str] | str) -> frozenset[str]:
    """Return the finding ids in `given`. One item may hold several, with commas or spaces."""
    ids = frozenset(" ".join(listed(given)).replace(",", " ").lower().split())
    for id in sorted(ids):
        if not re.fullmatch(f"[0-9a-f]{{{ID_LENGTH}}}", id):
            raise UsageError(
                f"{id!r} is not a finding's id. Give the {ID_LENGTH} characters on its Id line."
            )
    return ids


async def log_accepted(database: Database, findings: Iterable[Finding], operator: str) -> bool:
    """Add the accepted findings to the rollout log. Return whether any was written."""
    details = [
        f"{found.id}: {found.kind} in {found.workflow}. {found.location}".rstrip()
        for found in findings
        if found.accepted
    ]
    if not details or not await rollouts.may_record(database):
        return False
    async with database.transaction() as transaction:
        for detail in details:
            await rollouts.record(transaction, operator, "accept", None, None, detail)
    return True
