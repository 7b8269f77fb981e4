"""The search: take every move from a waiting run, and go on from wherever that shows news."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from heapq import heappop, heappush
from itertools import count
from traceback import walk_tb
from types import FrameType
from typing import Any

from msgspec import Raw, Struct
from msgspec.structs import replace

from driftway.definition import Definition
from driftway.model import events as e
from driftway.model.exports import FORMAT, Export
from driftway.model.payloads.serializer import Serializer
from driftway.model.status import Block, status_after
from driftway.release.lookahead.inputs import Doubt, Inputs, Move, RealValues
from driftway.release.lookahead.places import Feature, Place, Variety, place_of
from driftway.replay import Blocked, Deployment, Execution
from driftway.replay.blocks import bug_in
from driftway.replay.stack import is_user_frame
from driftway.worker.workflows.watchdog import WATCHDOG

MOVES = 2_000
"""The most turns that one search takes."""
_REPLAYED_EVENTS = 300_000
"""A coroutine cannot be copied, so each move replays its history. This bounds that work."""
# How many states of one place are explored, unless they run a new line:
_REAL_STATES = 16
"""States that real values lead to."""
_DETOURS = 4
"""States that a made-up value or an early message leads to."""
_MESSAGES = 16
"""States that messages lead to, at a place that waits only for messages or time."""
_START_TIME = 1_893_456_000.0
"""2030-01-01. It is fixed, so that generated histories are the same each time."""

Line = tuple[str, int]


class Crash(Struct, frozen=True):
    """An error that would block the run."""

    block: Block
    error: BaseException
    lines: frozenset[Line]
    """The lines of the user's code in its traceback."""


class Reached(Struct, frozen=True):
    """The result of one move."""

    origin: Export
    """The run that the search started from."""
    run: Export
    """That run with the turns that lead here. After a crash, it lacks the turn that crashed."""
    path: tuple[Move, ...]
    doubt: Doubt
    place: Place | None = None
    """Where the run now waits, or None if it has closed or crashed."""
    crash: Crash | None = None
    lines: frozenset[Line] = frozenset()
    """The lines of the user's code that the move ran without an exception."""
    detour: bool = False
    """Whether its path has a made-up value, or a move that left the run where it was."""
    new: bool = False
    """Whether it showed a place, a line or a variable's value for the first time."""


def new_run(definition: Definition, start: e.Start | None = None) -> Export:
    """Return a run that has not begun. Without `start`, the search makes up its arguments."""
    return Export(
        format=FORMAT,
        workflow_id="a-new-run",
        run_id="00000000-0000-7000-8000-000000000000",
        type=definition.name,
        queue=definition.queue or "default",
        compatibility=None,
        status="running",
        fingerprint=None,
        change_points={},
        start=start,
        unread=[],
        turns=[],
    )


class Explorer:
    """One bounded, repeatable search of a workflow's futures. It runs no activity or side effect.

    ```python
    for reached in Explorer(definition).explore([new_run(definition)]):
        print(reached.place, [move.description for move in reached.path], reached.run.turns)
    ```
    """

    def __init__(
        self,
        definition: Definition,
        inputs: Inputs | None = None,
        marker: str | None = None,
        moves: int = MOVES,
        detours: int = _DETOURS,
    ) -> None:
        self._detours = detours
        self._definition = definition
        self._inputs = inputs or Inputs(definition, RealValues())
        self._marker = marker
        self._variety = Variety(self._inputs.literals)
        self._moves_left, self._events_left = moves, _REPLAYED_EVENTS
        self._queue: list[tuple[tuple[int, ...], Reached, list[Move]]] = []
        self._order = count()
        self._visits: Counter[tuple[Place, bool, bool]] = Counter()
        self._combinations: dict[Place, set[frozenset[Feature]]] = {}
        self._lines: dict[tuple[Line, object], Doubt] = {}
        self._is_user_file: dict[str, bool] = {}
        self.exhausted = False
        """Whether the search stopped at its limit, with a place still unexplored."""

    def explore(self, runs: Iterable[Export]) -> Iterator[Reached]:
        """Yield the result of each move, from these open runs onwards. They must replay."""
        for run in runs:
            start = Reached(run, run, (), Doubt.NONE)
            if moves := self._inputs.first_moves(run):
                heappush(self._queue, ((0, 0, 0, next(self._order)), start, moves))
            elif run.turns and (reached := self._take(start, None)).crash:
                yield reached
        while self._queue:
            (visits, *_), source, moves = heappop(self._queue)
            for move in moves:
                if self._moves_left <= 0 or self._events_left <= 0:
                    self.exhausted = not visits
                    return
                self._moves_left -= 1
                self._events_left -= sum(len(turn.events) for turn in source.run.turns)
                yield self._take(source, move)

    def _take(self, source: Reached, move: Move | None) -> Reached:
        """Replay `source`, take the move if there is one, and queue the moves that follow."""
        run, path = source.run, source.path if move is None else (*source.path, move)
        doubts = [source.doubt, Doubt.NONE if move is None else move.doubt]
        lines: set[Line] = set()
        execution = execution_of(self._definition, self._inputs, self._marker, run, doubts)
        with WATCHDOG:
            try:
                execution.replay_all(WATCHDOG.each(run.turns, execution))
                if move is not None:
                    WATCHDOG.watch(execution)
                    with self._tracing(lines):
                        run = advance(execution, run, move)
                reached = Reached(source.origin, run, path, max(doubts), lines=frozenset(lines))
                return self._note(reached, execution, source)
            except Blocked as blocked:
                crash = self._crash(blocked.block, execution.error or blocked)
                return Reached(source.origin, run, path, max(doubts), crash=crash)
            finally:
                execution.discard()
                WATCHDOG.watch(None)

    def _note(self, reached: Reached, execution: Execution, source: Reached) -> Reached:
        stacks = [] if execution.closed else execution.waiting_frames()
        place, doubt = place_of(execution, stacks), reached.doubt
        keys = [(line, place.versions) for line in reached.lines]
        fresh = [key for key in keys if key not in self._lines or doubt < self._lines[key]]
        self._lines |= dict.fromkeys(fresh, doubt)
        if execution.closed:
            return replace(reached, new=bool(fresh))
        features = self._variety.features(execution, stacks)
        calls = Counter((s.command.name, s.cancel_requested) for s in execution.open_calls)
        features += [("open steps", (call, min(n, 3))) for call, n in calls.items()]
        features.append(("a timer", execution.wake_at is not None))
        if self._definition.change_points:  # It decides the versions that are still to come.
            features.append(("born", (reached.run.fingerprint, reached.run.compatibility)))
        new = self._variety.is_new(place, features, doubt) or bool(fresh)
        stayed = place == source.place
        detour = source.detour or stayed or doubt >= Doubt.MADE_UP
        reached = replace(reached, place=place, detour=detour, new=new)
        limit = _DETOURS if stayed else self._detours if detour else _REAL_STATES
        if stayed and not calls:
            # A wait may need several messages together, each of which has been seen alone.
            state = frozenset(f for f in features if f[0].startswith("self."))
            states = self._combinations.setdefault(place, set())
            limit, new = _MESSAGES, new or state not in states
            states.add(state)
        visits = self._visits[place, detour, stayed]
        if fresh or not reached.path or (new and visits < limit):
            self._visits[place, detour, stayed] += 1
            # Every place is explored once before any is explored twice, in case of the limit.
            rank = visits + (stayed or (detour and (place, False, False) in self._visits))
            priority = (rank, doubt, len(reached.path), next(self._order))
            moves = self._inputs.moves(execution, len(reached.run.turns))
            heappush(self._queue, (priority, reached, moves))
        return reached

    def _crash(self, block: Block, error: BaseException) -> Crash:
        error = bug_in(error)
        frames = walk_tb(error.__traceback__)
        lines = ((f.f_code.co_filename, n) for f, n in frames if self._is_users(f))
        return Crash(block, error, frozenset(lines))

    def _is_users(self, frame: FrameType) -> bool:
        file = frame.f_code.co_filename
        if (known := self._is_user_file.get(file)) is None:
            known = is_user_frame(frame, self._definition) and not file.startswith("<")
            self._is_user_file[file] = known
        return known

    @contextmanager
    def _tracing(self, lines: set[Line]) -> Iterator[None]:
        def trace(frame: FrameType, event: str, arg: Any) -> Any:
            if not self._is_users(frame):
                return None
            line = frame.f_code.co_filename, frame.f_lineno
            if event in ("call", "line"):  # A coroutine that resumes is called again.
                lines.add(line)
            elif event == "exception" and arg[0] is not StopIteration:  # That ends an `await`.
                lines.discard(line)
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(previous)


def execution_of(
    definition: Definition, inputs: Inputs, marker: str | None, run: Export, doubts: list[Doubt]
) -> Execution:
    """Return an execution that simulates side effects, and adds the doubt of each to `doubts`."""

    def side_effect(origin: str, serializer: Serializer) -> tuple[Raw, str | None]:
        result, result_type, doubt = inputs.side_effect(origin, serializer)
        doubts.append(doubt)
        return result, result_type

    stored = {run.fingerprint or "": run.change_points}
    builds = {(run.type, run.compatibility or ""): run.build_change_points}
    return Execution(definition, Deployment(marker, stored, side_effect, builds))


def advance(execution: Execution, run: Export, move: Move) -> Export:
    """Take one live turn, and return the run with that turn added."""
    at = execution.now if run.turns else _START_TIME
    if move.fires_timer:
        at = execution.wake_at or at
    # The cancel goes first so that the turn never has to be taken again.
    events = execution.advance(at, move.inputs, timers=move.fires_timer, cancel_first=True)
    ending = events[-1] if execution.closed else None
    return replace(
        run,
        turns=[*run.turns, e.Turn(at, events)] if events else run.turns,
        status=status_after(ending) if isinstance(ending, e.Ending) else "running",
        fingerprint=execution.started.workflow_definition_fingerprint,
        change_points=run.change_points
        if run.fingerprint
        else dict(execution.definition.change_points),
        start=None,
        unread=[],
    )
