"""The fingerprint of a definition.

It is stored with every run, so neither this file nor `outline` may ever change what it hashes.
"""

import hashlib
import json
from collections.abc import Iterable

from driftway.definition.scanner import Unit
from driftway.model.changes import ChangePoint


def fingerprint(lineage: list[Unit], covered: list[Unit], points: Iterable[ChangePoint]) -> str:
    """Hash a class and its bases in order, the code they reach in any order, and the points."""
    nodes = {unit.node for unit in covered}
    document = [
        [unit.digest for unit in lineage],
        sorted({_linked(unit) for unit in covered if not unit.inside(nodes)}),
        sorted([p.change_id, p.kind, p.min_supported, p.max_supported] for p in points),
    ]
    return "sha256:" + hashlib.sha256(json.dumps(document).encode()).hexdigest()


def _linked(unit: Unit) -> str:
    """Module names are not hashed, so this is what tells `mail.send` from `sms.send`."""
    links = (
        ",".join(sorted({named.digest for named in reference.reach.named}))
        for reference in unit.references
        if reference.reach.named
    )
    return " ".join((unit.digest, *links))
