"""`dw workflow:replay`: report a local replay, and stop it in pdb."""

import pdb
import sys
from collections.abc import Iterator
from types import FrameType, TracebackType
from typing import Any

from msgspec.json import encode

from driftway.cli import output, reports
from driftway.definition import App
from driftway.model.exports import Export
from driftway.process import terminal
from driftway.process.terminal import indented
from driftway.release import LocalReplay, replay_locally
from driftway.replay import Execution
from driftway.replay.blocks import bug_in
from driftway.replay.stack import is_user_frame, stack_in_turn
from driftway.replay.task_stacks import lines_at, raised_at


class _StepDebugger(pdb.Pdb):
    """Stops in the workflow's frame that asks for a step, and steps over the engine after that."""

    def __init__(self, step: int) -> None:
        super().__init__()
        self._step = step
        self._first_frame: FrameType | None = None
        self.reached = self.quitting = False

    def watch(self, execution: Execution) -> None:
        def on_step(step: int) -> None:
            if step != self._step:
                return
            frames = (frame for frame, _ in stack_in_turn())
            own = next((f for f in frames if is_user_frame(f, execution.definition)), None)
            if own is not None:
                terminal.note(f"The code is asking for step {step}.")
                self._first_frame, self.reached = own, True
                self.set_trace()
                return  # pdb stops at this line, and `interaction` shows the workflow's instead.

        execution.watch_steps(on_step)

    def detach(self) -> None:
        if self.reached and not self.quitting:
            self.clear_all_breaks()
            self.set_continue()

    def interaction(self, frame: FrameType | None, traceback: Any) -> None:
        frame, self._first_frame = self._first_frame or frame, None
        super().interaction(frame, traceback)

    def stop_here(self, frame: FrameType) -> bool:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        hidden = package in ("driftway", "msgspec") or package in sys.stdlib_module_names
        return self._first_frame is not None or (not hidden and super().stop_here(frame))

    def user_exception(self, frame: FrameType, exc_info: Any) -> None:
        if exc_info[0] is not StopIteration:  # That is only how an await gets its result.
            super().user_exception(frame, exc_info)


def _traceback_to_debug(execution: Execution) -> TracebackType | None:
    """Return the user's frames in which the fault arose, or else those in which the code waits."""
    error = execution.error or execution.failure
    positions = raised_at(bug_in(error), execution.definition) if error else []
    if not positions:
        waiting = next(iter(execution.waiting_frames()), ())
        positions = [(frame, frame.f_lasti) for frame in waiting]
    traceback = None
    for position in reversed(positions):
        traceback = TracebackType(traceback, *position, lines_at(position)[0])
    return traceback


def _report(run: Export, found: LocalReplay) -> Iterator[str]:
    yield f"Replayed {found.turns:,} of {len(run.turns):,} turns of {run.workflow_id}."
    if found.next_turn:
        yield from ("", "Its next turn would commit:", *reports.event_table(found.next_turn))
    if stack := list(reports.stack_lines(found.stack)):
        yield from ("", *stack)
    if found.failure and not found.stack.block:
        yield from ("", *indented(f"The code fails the run with {found.failure}", ""))
        yield from indented(found.failure.origin.traceback, "  | ")


def run_command(
    run: Export, app: App, debug: bool, step: int | None, side_effects: bool, as_json: bool
) -> int:
    """Replay the run and print what happened. Return 1 if this code would block it, or else 0."""
    debugger = None if step is None else _StepDebugger(step)
    steps: list[int] = []
    no_frame = False

    def before(execution: Execution) -> None:
        execution.watch_steps(steps.append)
        if debugger is not None:
            debugger.watch(execution)

    def after(execution: Execution, found: LocalReplay) -> None:
        nonlocal no_frame
        if debugger is not None:
            debugger.detach()
            if debugger.quitting:
                return
        if as_json:
            output.say_json(encode(found))
        else:
            output.say_all(_report(run, found))
        if debugger is not None and not debugger.reached:
            terminal.note(f"The workflow's code did not ask for step {step}.")
        if debug and (debugger is None or found.stack.block):
            if traceback := _traceback_to_debug(execution):
                pdb.post_mortem(traceback)
            else:
                no_frame = True

    try:
        found = replay_locally(run, app, side_effects=side_effects, before=before, after=after)
    finally:
        if debugger is not None:
            debugger.detach()
    if no_frame and debugger is None:
        if steps and found.stack.block:
            terminal.note("The code had returned by then. Replaying again, up to its last step.")
            return run_command(run, app, debug, steps[-1], side_effects, as_json)
        terminal.note("There is no fault or wait to stop at. Choose a step with --step.")
    has_quit = debugger is not None and debugger.quitting
    return 1 if found.stack.block and not has_quit else 0
