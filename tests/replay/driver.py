"""A run in memory: what a worker does around `Execution`, with no servers and no pytest."""

import re

import msgspec
from msgspec import Raw

from driftway.definition import define
from driftway.model import events as ev
from driftway.model.failures import Failure
from driftway.replay import Blocked, CancelMissed, Deployment, Execution

START = 1_800_000_000.0
_OWN = object()


def raw(value):
    return Raw(msgspec.json.encode(value))


def decoded(data):
    return msgspec.json.decode(data)


def signal_of(name, *args, id="m"):
    return ev.SignalReceived(id, name, raw(args))


def update_of(name, *args, id="m"):
    return ev.UpdateReceived(id, name, raw(args))


class Run:
    """Keeps its turns as JSON. With `cache` off, each turn begins with a replay."""

    def __init__(self, cls, *, cache=True, worker=None, run_id="run-1"):
        self.cache, self.run_id = cache, run_id
        self.rows = []
        self.now = START
        self.stored = {}
        self.execution = None
        self.replies, self.carried, self.wake_at = [], (), None
        self.deploy(cls, worker)

    def deploy(self, cls, worker=None):
        """Hand the run to a worker with this code, and this current compatibility marker."""
        self.evict()
        self.definition, self.worker = define(cls), worker
        self.stored[self.definition.fingerprint] = self.definition.change_points
        return self

    def evict(self):
        if self.execution is not None:
            self.execution.discard()
            self.execution = None

    def load(self):
        if self.execution is None:
            self.execution = Execution(self.definition, Deployment(self.worker, self.stored))
            try:
                turns = [ev.Turn(at, ev.decode_events(text)) for at, text in self.rows]
                self.execution.replay_all(turns[:-1])
                for last in turns[-1:]:
                    self.execution.replay(last)
            except Blocked:
                self.evict()
                raise
        return self.execution

    def without_origins(self):
        """Make its history as schema 9 recorded it."""
        self.rows = [(at, re.sub(r',"origin":"[^"]*"', "", text)) for at, text in self.rows]
        return self

    def reload(self):
        self.evict()
        return self.load()

    def turn(self, *inputs, **options):
        """Take one turn and commit it. Returns its events."""
        assert self.closing is None, "the run has closed"
        execution = self.load()
        try:
            events = execution.advance(self.now, inputs, **options)
        except CancelMissed:
            events = None
        except Blocked:
            self.evict()
            raise
        if events is None:
            self.evict()
            assert not options.get("cancel_first")
            return self.turn(*inputs, **options, cancel_first=True)
        self.replies, self.carried, self.wake_at = (
            execution.replies,
            execution.carried,
            execution.wake_at,
        )
        if events:
            self.rows.append((self.now, ev.to_text(events)))
        if not self.cache or execution.closed:
            live = _state(execution)
            assert _state(self.reload()) == live
            self.evict()
        return events

    def start(self, *args, marker=None, fingerprint=_OWN, carried=(), scheduling=ev.SCHEDULING):
        definition = self.definition
        started = ev.WorkflowStarted(
            workflow_id="wf-1",
            run_id=self.run_id,
            workflow_type=definition.name,
            queue="default",
            args=raw(args),
            compatibility=marker,
            workflow_definition_fingerprint=(
                definition.fingerprint if fingerprint is _OWN else fingerprint
            ),
            scheduling=scheduling,
        )
        self.turn(started, *carried)
        return self

    # Inputs. A step is named by its activity or child, and if need be by its arguments.

    def step(self, name, *args):
        found = [
            command
            for command in self.open
            if command.name == name and (not args or decoded(command.args) == list(args))
        ]
        assert found, f"{name}{args} is not open; these are: {self.waiting}"
        return found[0].step

    def result_of(self, name, *args, result=None):
        return ev.ActivityCompleted(self.step(name, *args), raw(result))

    def failure_of(self, name, *args):
        return ev.ActivityFailed(self.step(name, *args), Failure("OSError", f"{name} broke"))

    def complete(self, name, *args, result=None):
        return self.turn(self.result_of(name, *args, result=result))

    def fail(self, name, *args):
        return self.turn(self.failure_of(name, *args))

    def stopped(self, name, *args):
        return self.turn(ev.ActivityCancelled(self.step(name, *args)))

    def signal(self, name, *args):
        return self.turn(signal_of(name, *args))

    def update(self, name, *args, id="m"):
        self.turn(update_of(name, *args, id=id))
        return self.replies

    def cancel(self, reason=""):
        return self.turn(ev.CancelRequested(reason))

    def wait(self, seconds):
        self.now += seconds
        return self.turn()

    def finish(self):
        """Complete steps, oldest first, until none is open."""
        while self.closing is None and self.open:
            self.turn(ev.ActivityCompleted(self.open[0].step, raw(None)))
        return self

    def query(self, name, *args):
        try:
            return decoded(self.load().query(name, raw(args)))
        finally:
            if self.execution is not None and self.execution.changed_by_query:
                self.evict()

    # What history says.

    @property
    def events(self):
        return [event for _, text in self.rows for event in ev.decode_events(text)]

    def of(self, kind):
        return [event for event in self.events if isinstance(event, kind)]

    @property
    def open(self):
        ended = {outcome.step for outcome in self.of(ev.Outcome)}
        steps = self.of(ev.ActivityScheduled | ev.ChildStarted)
        return [command for command in steps if command.step not in ended]

    @property
    def waiting(self):
        return [_label(command) for command in self.open]

    @property
    def called(self):
        return [_label(command) for command in self.of(ev.ActivityScheduled)]

    @property
    def markers(self):
        return {marker.change_id: marker.version for marker in self.of(ev.VersionMarkerRecorded)}

    @property
    def closing(self):
        last = ev.decode_events(self.rows[-1][1]) if self.rows else []
        return next((event for event in last if isinstance(event, ev.Closing)), None)

    @property
    def result(self):
        assert isinstance(self.closing, ev.WorkflowCompleted), self.closing or self.waiting
        return decoded(self.closing.result)


def _label(command):
    return " ".join(map(str, [command.name, *decoded(command.args)]))


def _state(execution):
    return execution.closed, execution.wake_at, list(execution.open_steps), execution.now
