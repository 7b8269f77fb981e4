"""The state machine for one run inside one worker. It does no I/O and reads no clock.

`RunTable` and `WorkflowProcessor` drive it. They report what happened by calling a method, and then
do the work that the new state stands for. docs/architecture.md has the diagram.
"""

from enum import Enum, auto
from typing import Generic, TypeVar

R = TypeVar("R")


class RunState(Enum):
    IDLE = auto()
    """Not queued for anything. The driver calls `schedule` before it yields to the event loop."""
    LOADING = auto()
    """The run's row, inbox and missing history are being read."""
    WAITING_TO_REPLAY = auto()
    """Its history has more pages, and only a few long histories are replayed at once."""
    READY = auto()
    """Replay has caught up. Workflow code runs when the next commit batch is formed."""
    COMMITTING = auto()
    """Its turn is being written."""
    REFUSING = auto()
    """This build cannot advance the run, and the reason is being written."""
    RELEASED = auto()
    """This worker has nothing more to do. A later wake-up starts a new state machine."""


# Looking a member up on an Enum is slow on Python 3.11, and every turn makes several transitions.
IDLE = RunState.IDLE
LOADING = RunState.LOADING
WAITING_TO_REPLAY = RunState.WAITING_TO_REPLAY
READY = RunState.READY
COMMITTING = RunState.COMMITTING
REFUSING = RunState.REFUSING
RELEASED = RunState.RELEASED


class InvalidTransitionError(RuntimeError):
    """The driver reported something that cannot happen in the run's state. This is a bug."""


class RunStateMachine(Generic[R]):
    """Decides a run's next state, and holds the results (`R`) of its local activities.

    Wake-ups and results can arrive in any state. Each result leaves exactly once: in a turn that
    is committed, or through `give_up`, whose caller writes it to the run's inbox.
    """

    __slots__ = (
        "cancel_first",
        "committing",
        "forced",
        "inbox_complete",
        "isolated",
        "may_skip_input",
        "needs_whole_inbox",
        "results",
        "state",
        "woken",
    )

    def __init__(self) -> None:
        self.state = IDLE
        self.results: list[R] = []
        """Results that are waiting for a turn."""
        self.committing: list[R] = []
        """Results that are part of the turn being committed."""
        self.woken = False
        """Postgres may have input that no load has asked for yet."""
        self.forced = False
        """The run needs a turn even if its inbox is empty, for example to fire a timer."""
        self.isolated = False
        """The run is a poison candidate, and its next turn runs in isolation."""
        self.inbox_complete = False
        """The next turn follows a load that reached the end of the inbox, so timers may fire."""
        self.needs_whole_inbox = False
        """The next load must read the whole inbox, or as much of it as one turn may hold."""
        self.cancel_first = False
        """The next turn must apply a cancel request before its other inputs."""
        self.may_skip_input = False
        """The next turn may go without input that this build does not know."""

    def wake(self, forced: bool = False) -> None:
        self.woken = True
        self.forced |= forced

    def isolate(self) -> None:
        self.isolated = True
        self.wake(forced=True)

    def add_result(self, result: R) -> None:
        self.results.append(result)

    def schedule(self, *, cached: bool, accepting: bool) -> RunState:
        """Choose the next state. A worker that is not `accepting` work only commits its results."""
        if self.state is not IDLE:
            raise self._invalid()
        if self.results and cached and not self.woken:
            self.state = READY  # No load: the commit's fence catches a stale cache.
        elif self.results or (self.woken and accepting):
            self.state = LOADING
        else:
            self.state = RELEASED
        return self.state

    def begin_load(self) -> bool:
        """Note that a load is being sent. Return whether a turn must follow whatever it finds."""
        if self.state is not LOADING:
            raise self._invalid()
        self.woken = False
        return self.needs_turn

    @property
    def needs_turn(self) -> bool:
        return self.forced or bool(self.results)

    def found_nothing(self) -> None:
        if self.state is not LOADING:
            raise self._invalid()
        self.state = IDLE

    def found_more_history(self, *, has_replay_slot: bool) -> None:
        if self.state is not LOADING:
            raise self._invalid()
        self.state = LOADING if has_replay_slot else WAITING_TO_REPLAY
        self.forced = True

    def resume_replay(self) -> None:
        if self.state is not WAITING_TO_REPLAY:
            raise self._invalid()
        self.state = LOADING

    def caught_up(self, *, inbox_complete: bool) -> None:
        if self.state is not LOADING:
            raise self._invalid()
        self.state = READY
        self.inbox_complete = inbox_complete
        self.forced &= self.woken  # A wake-up that came during the load still needs its own turn.

    def took_turn(self, results: int | None = None) -> None:
        """Workflow code has consumed the oldest `results` results, or all. The commit is next."""
        if self.state is not READY:
            raise self._invalid()
        self.state = COMMITTING
        self.committing = self.results[:results]
        del self.results[:results]
        self.inbox_complete = False

    def committed(self) -> list[R]:
        """Return the results that the commit stored."""
        if self.state is not COMMITTING:
            raise self._invalid()
        self.state = IDLE
        stored, self.committing = self.committing, []
        self.needs_whole_inbox = self.cancel_first = self.isolated = self.may_skip_input = False
        return stored

    def restart(
        self, *, whole_inbox: bool = False, cancel_first: bool = False, skip_input: bool = False
    ) -> None:
        """Throw the turn away but keep its results, so that the run is loaded and tried again."""
        if self.state not in (READY, COMMITTING, REFUSING):
            raise self._invalid()
        self.state = IDLE
        self._restore_results()
        self.needs_whole_inbox |= whole_inbox
        self.cancel_first |= cancel_first
        self.may_skip_input |= skip_input
        self.wake(forced=True)

    def refuse(self) -> None:
        if self.state not in (LOADING, READY, COMMITTING):
            raise self._invalid()
        self.state = REFUSING
        self._restore_results()

    def give_up(self, *, after_error: bool = False) -> list[R]:
        """Take no turn. Return the results, which the caller must write to the run's inbox."""
        if self.state not in (LOADING, COMMITTING, REFUSING):
            raise self._invalid()
        self.state = IDLE
        self._restore_results()
        if after_error:
            self.woken = False  # Do not spin on the error. A sweep finds the run when it is due.
        results, self.results = self.results, []
        return results

    def _restore_results(self) -> None:
        self.results[:0] = self.committing
        self.committing = []

    def _invalid(self) -> InvalidTransitionError:
        return InvalidTransitionError(f"This cannot happen to a run that is {self.state.name}.")
