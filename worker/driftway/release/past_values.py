"""Check that a replay gives the same update results and random values as the run first did."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from driftway.definition import Definition
from driftway.model import events as e
from driftway.model.errors import PayloadError
from driftway.model.payloads.serializer import brief, decode_shown
from driftway.release.findings import Problem
from driftway.release.statements import location_of
from driftway.replay import Execution
from driftway.replay.draws import Draw, parse_draws

_SHOWN_CHARACTERS = 200


def has_past_values(turns: Iterable[e.Turn]) -> bool:
    return any(
        type(event) is e.UpdateReceived or getattr(event, "draws", "")
        for turn in turns
        for event in turn.events
    )


class PastValues:
    """Watches one replay. Others have seen these values, so the run's state must still match them.

    `replay_run` passes the turns through `watch`, and the replayed results to `on_result`.
    """

    def __init__(self, execution: Execution) -> None:
        self._execution = execution
        self._names: dict[str, str] = {}
        self._recorded: list[e.UpdateCompleted | e.UpdateFailed] = []
        self._replayed: dict[str, e.Reply] = {}
        self._draws_differ = False

    def on_result(self, result: e.Ending | e.Reply) -> None:
        if isinstance(result, e.Reply):
            self._replayed[result.id] = result

    def watch(self, turns: Iterable[e.Turn]) -> Iterator[e.Turn]:
        for turn in turns:
            yield turn
            drawn = self._execution.take_draws()
            recorded = next(
                (event.draws for event in turn.events if isinstance(event, e.Input)), ""
            )
            if recorded and recorded != drawn:
                self._draws_differ |= _have_shifted(parse_draws(recorded), parse_draws(drawn))
            for event in turn.events:
                if isinstance(event, e.UpdateReceived):
                    self._names[event.id] = event.name
                elif isinstance(event, e.UpdateCompleted | e.UpdateFailed):
                    self._recorded.append(event)

    def problems(self) -> list[Problem]:
        """Return what differed. Call this once the whole history has replayed."""
        definition, problems = self._execution.definition, []
        if self._draws_differ:
            cause = (
                "A call of uuid4() or random() was added, removed, moved or changed, so values "
                "that these runs drew in the past would come out differently."
            )
            cure = "Guard the change with patched(), or draw a new value with side_effect()."
            where = location_of(definition.interface.body)
            problems.append(Problem("changed past", definition.name, where, cause, cure))
        for reply in self._recorded:
            name, now = self._names.get(reply.id, ""), self._replayed.get(reply.id)
            handler = definition.interface.handlers.get(("update", name))
            if handler is not None and not _same_reply(definition, name, reply, now):
                cause = f"The update {name} would now give another answer than its caller got."
                cure = (
                    "Keep the old answer for these runs: call patched() in handle, and let the "
                    "handler read the result from an attribute."
                )
                where, sides = location_of(handler.fn), (_show(reply), _show(now))
                problems.append(
                    Problem("changed past", definition.name, where, cause, cure, *sides)
                )
        return problems


def _have_shifted(recorded: Sequence[Draw], drawn: Sequence[Draw]) -> bool:
    """Whether any recorded draw gets another value. A draw added after the others changes none."""
    was, now = _by_occurrence(recorded), _by_occurrence(drawn)
    if any(was[key] != now[key] for key in was.keys() & now.keys()):
        return True
    # The other statements were edited, added or removed. Only an edit in place is surely safe.
    gone = [(draw.position, draw.method) for key, draw in was.items() if key not in now]
    new = [(draw.position, draw.method) for key, draw in now.items() if key not in was]
    return bool(gone and new) and gone != new


def _by_occurrence(draws: Sequence[Draw]) -> dict[tuple[str, int], Draw]:
    seen, keyed = Counter[str](), {}
    for draw in draws:
        seen[draw.site] += 1
        keyed[draw.site, seen[draw.site]] = draw
    return keyed


def _same_reply(definition: Definition, name: str, was: e.Reply, now: e.Reply | None) -> bool:
    if not (isinstance(was, e.UpdateCompleted) and isinstance(now, e.UpdateCompleted)):
        return type(was) is type(now)
    if was.result == now.result or _extends(decode_shown(now.result), decode_shown(was.result)):
        return True
    # The type may have lost a field or gained an upcast, and a set may have another order.
    decode = definition.interface.handlers["update", name].signature.result.decode
    try:
        return bool(decode(was.result) == decode(now.result))
    except (PayloadError, ValueError):  # The `==` of an array cannot be made a bool.
        return False


def _extends(now: Any, was: Any) -> bool:
    """Whether the JSON is the same, apart from fields that were added."""
    if isinstance(now, dict) and isinstance(was, dict):
        return all(key in now and _extends(now[key], part) for key, part in was.items())
    if isinstance(now, list) and isinstance(was, list):
        return len(now) == len(was) and all(map(_extends, now, was))
    return bool(now == was)


def _show(reply: e.Reply | None) -> str:
    if isinstance(reply, e.UpdateCompleted):
        return brief(reply.result, _SHOWN_CHARACTERS)
    return "no answer yet" if reply is None else "a failure"
