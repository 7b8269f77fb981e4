"""Comparing two builds' call sites, to tell whether a step was edited in place or has moved.

`before` is the stack of call sites that history has for a step, and `now` is the stack that issues
the step on replay. Both have the innermost frame first.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile

from driftway.definition.call_sites import CallSite, CallSites, LoopId

Stack = Sequence[CallSite]


def items_reordered(before: LoopId, now: LoopId) -> bool:
    return before.unordered == now.unordered and before.ordered != now.ordered


def items_moved(before: LoopId, now: LoopId) -> bool:
    return before.length != now.length or items_reordered(before, now)


def same_items(before: Stack, now: Stack) -> bool:
    """Return whether both calls ran in loops over the same constants."""
    return bool(loops := _loops(before)) and loops == _loops(now)


def how_moved(
    sites: CallSites,
    before: Stack,
    now: Stack,
    *,
    is_timer: bool = False,
    loops: Callable[[LoopId, LoopId], bool] = items_moved,
) -> str | None:
    """Return a sentence that explains why this is not the recorded call, or None if it may be."""
    if any(map(loops, _loops(before), _loops(now))):
        return "The items of the loop around this call were added to, removed or reordered."
    if is_timer and [site.position for site in before] == [site.position for site in now]:
        # One timer may take another's old duration, as when 1 and 3 days become 3 and 7.
        return None
    left = [site for site in before if site.statement.digest not in _digests(now)]
    arrived = [site for site in now if site.statement.digest not in _digests(before)]
    for site in left:
        if location := sites.location_of(site.statement):
            return f"The recorded call is now at {location}, so steps were added or reordered."
    successors = {each.digest: each.copies for site in before for each in site.successors}
    if any(site.statement.copies <= successors.get(site.statement.digest, 0) for site in arrived):
        return "This call came after the recorded one, so a step was removed."
    # With another depth the call has moved into or out of a helper, which has other neighbours.
    pairs = zip(left, arrived, strict=True) if len(left) == len(arrived) else ()
    if any(_neighbours_changed(sites, old, new) for old, new in pairs):
        return "The recorded call was edited while a step beside it was added or removed."
    return None


def _neighbours_changed(sites: CallSites, old: CallSite, new: CallSite) -> bool:
    """Return whether the number of edited statements has changed, so that they cannot be paired."""
    if old.position == new.position:
        return False
    known = {each.digest for each in old.successors} & {each.digest for each in new.successors}
    gone, added = (
        list(takewhile(lambda each: each.digest not in known, site.successors))
        for site in (old, new)
    )
    # A conditional statement is not counted as added, since it may be behind `patched()`.
    certain = [each for each in added if not sites.is_conditional(new, each)]
    return not len(certain) <= len(gone) <= len(added)


def always_separate(before: Stack, now: Stack, later: Stack) -> bool:
    """Return whether a later call with the step's recorded arguments was in the old build too."""
    if not (later and before):
        return False
    if _digests(now) == _digests(before):
        return _digests(later) != _digests(now)
    successors = {each.digest for site in before for each in site.successors}
    return not successors.isdisjoint(_digests(later))


def _loops(stack: Stack) -> list[LoopId]:
    return [site.loop for site in stack if site.loop is not None]


def _digests(stack: Stack) -> list[str]:
    return [site.statement.digest for site in stack]
