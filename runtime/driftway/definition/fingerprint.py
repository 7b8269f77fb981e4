"""Computing the fingerprint that identifies one version of a workflow's code.

Every run stores it, so neither this module nor `outline` may ever change what is hashed.
"""

import hashlib
import json
from collections.abc import Iterable

from driftway.definition.scanner import Unit
from driftway.model.changes import ChangePoint


def fingerprint(lineage: list[Unit], covered: list[Unit], points: Iterable[ChangePoint]) -> str:
    """Hash the class and its bases in order, the code they reach, and the change points."""
    nodes = {unit.node for unit in covered}
    document = [
        [unit.digest for unit in lineage],
        sorted({_linked(unit) for unit in covered if not unit.inside(nodes)}),
        sorted([p.change_id, p.kind, p.min_supported, p.max_supported] for p in points),
    ]
    return "sha256:" + hashlib.sha256(json.dumps(document).encode()).hexdigest()


def _linked(unit: Unit) -> str:
    """Return the unit's digest, followed by the digests of the code that it refers to.

    Module names are not hashed, so this is what distinguishes `mail.send` from `sms.send`.
    """
    links = (
        ",".join(sorted({named.digest for named in reference.reach.named}))
        for reference in unit.references
        if reference.reach.named
    )
    return " ".join((unit.digest, *links))
