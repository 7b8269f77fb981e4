"""The SQL routines of a release, versioned by the hash of their text.

The files in `sql/routines/` and the statements in Python say `driftway.commit_turns(...)`. What
reaches Postgres is `"<namespace>".commit_turns_<hash>(...)`. Each release therefore installs and
calls its own set, and any number of sets can be in use on one schema.
"""

import hashlib
import re
from functools import cache, lru_cache
from pathlib import Path

from driftway.model.config.settings import DEFAULT_NAMESPACE
from driftway.store import constants, event_templates

SQL = Path(__file__).with_name("sql")

_CONSTANT = re.compile(r"\{\{([A-Z_]+)\}\}")
_DEFINITION = re.compile(rf"FUNCTION {DEFAULT_NAMESPACE}\.(\w+)\(")
_READ_ONLY = re.compile(rf"FUNCTION {DEFAULT_NAMESPACE}\.(\w+)\([^$]*\b(?:STABLE|IMMUTABLE) AS ")
_WRITE = re.compile(r"\b(?:INSERT|UPDATE|DELETE)\b")
_CALL = re.compile(rf"{DEFAULT_NAMESPACE}\.(\w+)\(")


def read_sql(file: Path) -> str:
    """Return a file's SQL, with each `{{NAME}}` replaced by that constant or event template."""
    values = vars(constants) | vars(event_templates)
    # A text stands inside a string literal, so its own quotes are doubled.
    return _CONSTANT.sub(
        lambda name: str(values[name[1]]).replace("'", "''"), file.read_text("utf-8")
    )


class RoutineSet:
    """The script that creates one version of the routines, and the names that they get.

    In the script, `{{hash}}` stands for the set's own hash.
    """

    def __init__(self, script: str) -> None:
        self.script = script
        self.hash = hashlib.sha256(script.encode()).hexdigest()[:12]
        self.names = frozenset(_DEFINITION.findall(script))
        self._volatile = self.names - {*_READ_ONLY.findall(script), "now"}
        self.qualify = lru_cache(maxsize=512)(self._qualify)
        """Rewrite a statement for a namespace, and make it call this set's routines."""

    def may_write(self, qualified: str) -> bool:
        """Whether a statement from `qualify` changes rows, or calls a routine that can."""
        calls = (f".{name}_{self.hash}(" for name in self._volatile)
        return bool(_WRITE.search(qualified)) or any(call in qualified for call in calls)

    def _qualify(self, statement: str, namespace: str) -> str:
        def versioned(call: re.Match[str]) -> str:
            return f"{call[0][:-1]}_{self.hash}(" if call[1] in self.names else call[0]

        statement = _CALL.sub(versioned, statement).replace("{{hash}}", self.hash)
        return statement.replace(f"{DEFAULT_NAMESPACE}.", f'"{namespace}".')


@cache
def current_routines() -> RoutineSet:
    """Return the routines of this release."""
    files = [*sorted(SQL.glob("routines/*.sql")), SQL / "routine_settings.sql"]
    return RoutineSet("\n".join(map(read_sql, files)))
