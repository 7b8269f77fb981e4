"""The definition of harm. It looks only at what runs did, never at the edit or the check."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence

from benchmarks.edits.scenarios import Rule
from benchmarks.edits.world import CALLER, Entry, Record

_UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


def harm(
    run: Record,
    past: int,
    old: Record,
    new: Record,
    rules: Sequence[Rule],
    renames: Mapping[str, str],
) -> str | None:
    """Return how the deploy harmed a run, or None if it did not.

    The first `past` entries of `run` date from before the deploy. `old` and `new` are runs with the
    same inputs that spent their whole lives on the old build and on the new one.
    """
    if run.faults:
        return run.faults[0]
    actual, before, after = (_comparable(record.entries, renames) for record in (run, old, new))
    references = [before] if new.faults else [before, after]
    for rule in rules:
        if not rule(actual) and all(map(rule, references)):
            return f"the rule {rule.__name__} is broken"
    # If the new build would have done the past with other values, such as an older price, then the
    # run rightly has values from both builds. Only its steps and the rules can then be compared.
    exact = Counter(actual[:past]) <= Counter(references[-1])
    for source in sorted({entry.source for entries in (actual, before) for entry in entries}):
        did, *expected = (_of(source, entries, exact) for entries in (actual, *references))
        if did not in expected:
            extra, missing = list(did - expected[-1]), list(expected[-1] - did)
            return f"it did {extra or 'nothing'} in place of {missing or 'nothing'}"
    return None


def _of(source: str, entries: list[Entry], exact: bool) -> Counter[object]:
    """Concurrent activities have no fixed order, so entries are counted, not listed."""
    return Counter(e[1:] if exact else e.name for e in entries if e.source == source)


def _comparable(entries: list[Entry], renames: Mapping[str, str]) -> list[Entry]:
    """Number the ids that the run drew, and call each renamed handler by its old name."""
    ids: dict[str, str] = {}
    old_names = {new: old for old, new in renames.items()}

    def numbered(value: object) -> object:
        if not isinstance(value, str):
            return value
        return _UUID.sub(lambda id: ids.setdefault(id[0], f"id-{len(ids) + 1}"), value)

    def named(entry: Entry) -> str:
        words = entry.name.split()
        return (
            " ".join(old_names.get(w, w) for w in words) if entry.source == CALLER else entry.name
        )

    return [Entry(e.source, named(e), tuple(map(numbered, e.values))) for e in entries]
