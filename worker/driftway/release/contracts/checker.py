"""Check a run's stored data, and what may still be sent to it, against this build's contracts."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Literal

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from driftway.definition import App, Definition
from driftway.definition.contracts import activity_contract, workflow_contract
from driftway.model import events as e
from driftway.model.contracts import Contract, Function, StoredContract, contracts_in_force
from driftway.model.errors import PayloadError
from driftway.model.exports import Export
from driftway.model.payloads.serializer import decode_shown
from driftway.model.payloads.shape_reader import ShapeReader
from driftway.model.payloads.unknown_fields import without_fields
from driftway.model.payloads.values import RefusalError
from driftway.model.status import OPEN
from driftway.release.contracts.comparison import Comparison, reads_alike, source_of
from driftway.release.contracts.field_use import FieldUse
from driftway.release.contracts.meaning import Change
from driftway.release.contracts.result_defaults import ResultDefaults
from driftway.release.findings import Kind, Problem
from driftway.release.statements import location_of
from driftway.workflow.declare import HandlerKind

Role = Literal["body", "activity", "child"] | HandlerKind
"""What a function is to the workflow whose contract lists it."""

_HANDLER_KINDS: tuple[HandlerKind, ...] = ("signal", "update", "query")


class ContractChecker:
    """Owns the comparisons between one build and the contracts that came before it.

    `stored` holds the contracts from the database. An export brings its own, so no database is
    needed. Data that was stored under no known contract is only checked to decode, by replay.
    `RunChecker` calls `problems`, and `outside_runs` uses the comparisons for tasks and schedules.
    """

    def __init__(
        self, app: App, stored: Iterable[StoredContract] = (), queues: Collection[str] = ()
    ) -> None:
        self.app = app
        self._stored: defaultdict[tuple[str, str], list[StoredContract]] = defaultdict(list)
        for found in stored:
            self._stored[found.kind, found.name].append(found)
        self._queues = {*queues, *(definition.queue for definition in app.workflows.values())}
        self._queues |= {activity.queue for activity in app.activities.values()}
        self.changed_activities = frozenset(
            name
            for name, contract in app.activity_contracts.items()
            if any(found.contract != contract for found in self._stored["activity", name])
        )
        self._changed_workflows = {
            name
            for name, definition in app.workflows.items()
            if any(
                found.contract != definition.contract for found in self._stored["workflow", name]
            )
        }
        # Contracts hold dicts, so they are cached by identity, and kept alive by the cache.
        self._comparisons: dict[tuple[int, str, Role, str], tuple[Contract, Comparison | None]] = {}
        self._senders: dict[tuple[int, str], tuple[Contract, list[Problem]]] = {}
        self._field_use: dict[str, FieldUse] = {}
        self._result_defaults: dict[Comparison, ResultDefaults] = {}
        self._interned: dict[str, Contract] = {}

    def in_force(self, kind: str, name: str, marker: str, at: float) -> Contract | None:
        """Return the contract that workers had loaded last at a time, or else the earliest."""
        stored = self._stored.get((kind, name), ())
        marked = [found for found in stored if found.marker == marker] or stored
        found = max(marked, key=lambda found: found.loaded_by(at), default=None)
        return found.contract if found else None

    def problems(self, run: Export, unfinished: Sequence[e.ActivityScheduled]) -> list[Problem]:
        """Return the run's problems. `unfinished` lists its activities that have no outcome."""
        if not self._may_differ(run):
            return []
        contracts = self._by_turn(run)
        problems = list(self._waiting_calls(run, contracts, unfinished))
        if (definition := self.app.workflows.get(run.type)) is not None:
            problems += self._inputs(run, contracts)
            if run.status in OPEN:
                for contract in {id(found): found for found in contracts if found}.values():
                    problems += self._sender_problems(contract, definition)
        return problems

    def with_new_defaults(self, run: Export) -> Iterator[tuple[str, set[str], Export]]:
        """Yield each activity whose past results a changed default would have altered.

        With its name come those fields, and the run as it would be with the altered results.
        """
        if not self._may_differ(run):
            return
        names: dict[int, str] = {}
        fields: defaultdict[str, set[str]] = defaultdict(set)
        results: defaultdict[str, dict[int, e.Event]] = defaultdict(dict)
        for turn, caller in zip(run.turns, self._by_turn(run), strict=False):
            for event in turn.events:
                if isinstance(event, e.ActivityScheduled):
                    names[event.step] = event.name
                elif isinstance(event, e.ActivityCompleted) and (name := names.get(event.step)):
                    old = self._of_activity(caller, run, name, turn.at)
                    if old and (defaults := self._defaults_of(old, run.type, name)):
                        data = defaults.rewrite(decode_shown(event.result), fields[name])
                        result = Raw(msgspec.json.encode(data))
                        results[name][id(event)] = replace(event, result=result)
        for name, altered in results.items():
            if fields[name]:
                turns = [e.Turn(t.at, [altered.get(id(x), x) for x in t.events]) for t in run.turns]
                yield name, fields[name], replace(run, turns=turns)

    def _defaults_of(self, old: Contract, type: str, name: str) -> ResultDefaults | None:
        comparison = self.comparison(old, type, "activity", name)
        if comparison is None or (activity := self.app.activities.get(name)) is None:
            return None
        if comparison not in self._result_defaults:
            self._result_defaults[comparison] = ResultDefaults(comparison, activity.fn)
        return self._result_defaults[comparison]

    def _may_differ(self, run: Export) -> bool:
        return bool(run.contracts or self.changed_activities or run.type in self._changed_workflows)

    def _by_turn(self, run: Export) -> list[Contract | None]:
        """Return the contract that was in force at each turn, and then the inbox's."""
        stored = run.contracts or self._stored.get(("workflow", run.type), ())
        times = [turn.at for turn in run.turns]
        in_force = contracts_in_force(stored, run.fingerprint, run.compatibility or "", times)
        contracts = [found.contract if found else None for found in in_force]
        if run.contracts:
            # Each export has its own copies, which would defeat the caches.
            own = {id(found.contract): self._intern(found.contract) for found in stored}
            contracts = [contract and own[id(contract)] for contract in contracts]
        return contracts

    def _intern(self, contract: Contract) -> Contract:
        return self._interned.setdefault(contract.digest(), contract)

    def comparison(self, old: Contract, type: str, role: Role, name: str) -> Comparison | None:
        """Return a function's comparison, or None if it reads alike or either side lacks it."""
        key = id(old), type, role, name
        if key not in self._comparisons:
            self._comparisons[key] = old, self._compare(old, type, role, name)
        return self._comparisons[key][1]

    def _compare(self, old: Contract, type: str, role: Role, name: str) -> Comparison | None:
        reader, definition = ShapeReader(), self.app.workflows.get(type)
        code = [unit.node for unit in definition.covered] if definition else []
        new = Contract()
        if definition is not None:
            new = workflow_contract(definition.cls, definition.reaches, reader)
        source = []
        if role == "activity" and (activity := self.app.activities.get(name)):
            source = source_of(activity.fn)
            if name not in new.activities:
                new = activity_contract(activity, reader)
        was, now = _function(old, role, name), _function(new, role, name)
        if was is None or now is None or reads_alike(was, old.types, now, reader.types):
            return None
        label = f"{type}.{name}" if role in _HANDLER_KINDS else name
        return Comparison(label, old, was, now, reader, [*code, *source])

    def report(
        self, kind: Kind, type: str, role: Role, name: str, where: str, changes: Iterable[Change]
    ) -> list[Problem]:
        """Turn changes into problems. `where` names the data, as in "An unread signal"."""
        return [
            Problem(
                "unused default" if self._is_unused(type, change) else kind,
                type,
                self._location(type, role, name),
                f"{where}: {change.cause}",
                change.cure,
                change.history[:200],
                change.code[:200],
            )
            for change in changes
        ]

    def _is_unused(self, type: str, change: Change) -> bool:
        if change.default_of is None or type not in self.app.workflows:
            return False
        if type not in self._field_use:
            self._field_use[type] = FieldUse(self.app.workflows[type])
        return self._field_use[type].is_unused(*change.default_of)

    def stored_data(
        self,
        old: Contract | None,
        type: str,
        role: Role,
        name: str,
        where: str,
        compare: Callable[[Comparison], list[Change]],
    ) -> list[Problem]:
        """Return the problems of one payload that was stored under the contract `old`."""
        comparison = old and self.comparison(old, type, role, name)
        try:
            changes = compare(comparison) if comparison else []
        except (PayloadError, RefusalError):
            return []  # Decoding it fails too, and that is reported with its own cause.
        return self.report("changed meaning", type, role, name, where, changes)

    def _location(self, type: str, role: Role, name: str) -> str:
        if role == "activity" and name in self.app.activities:
            return location_of(self.app.activities[name].fn)
        definition = self.app.workflows.get(name if role == "child" else type)
        if definition is None:
            return ""
        handlers = definition.interface.handlers
        handler = next((found for key, found in handlers.items() if key == (role, name)), None)
        return location_of(handler.fn if handler else definition.interface.body)

    def _of_activity(
        self, caller: Contract | None, run: Export, name: str, at: float
    ) -> Contract | None:
        if caller is not None and name in caller.activities:
            return caller
        return self.in_force("activity", name, run.compatibility or "", at)

    def _inputs(self, run: Export, contracts: Sequence[Contract | None]) -> Iterator[Problem]:
        """Check everything that workflow code has read, or will read."""
        steps: dict[int, str] = {}
        waiting: list[e.Event] = [*(run.start.carried if run.start else ()), *run.unread]
        if run.start is not None:
            args, where = run.start.args, "The input of an unstarted run"
            yield from self.stored_data(
                contracts[0], run.type, "body", run.type, where, lambda c: c.arguments(args)
            )
        turns = [*run.turns, e.Turn(float("inf"), waiting if run.status in OPEN else [])]
        for turn, old in zip(turns, contracts, strict=True):
            where = "In an inbox" if turn is turns[-1] else "In history"
            for event in turn.events:
                if isinstance(event, e.ActivityScheduled | e.ChildStarted):
                    steps[event.step] = event.name
                else:
                    yield from self._input(run, old, turn.at, where, event, steps)

    def _input(
        self,
        run: Export,
        old: Contract | None,
        at: float,
        where: str,
        event: e.Event,
        steps: dict[int, str],
    ) -> list[Problem]:
        role: Role
        match event:
            case e.WorkflowStarted(args=data):
                role, name = "body", run.type
            case e.SignalReceived(name=name, args=data):
                role = "signal"
            case e.UpdateReceived(name=name, args=data):
                role = "update"
            case e.ActivityCompleted(step, data) if step in steps:
                role, name = "activity", steps[step]
                old = self._of_activity(old, run, name, at)
            case e.ChildClosed(step, e.WorkflowCompleted(data)) if step in steps:
                role, name = "child", steps[step]
            case _:
                return []
        if ignored := getattr(event, "ignored", ()):
            data = without_fields(data, ignored)  # Replay does not read them either.
        compare = Comparison.result if role in ("activity", "child") else Comparison.arguments
        return self.stored_data(old, run.type, role, name, where, lambda c: compare(c, data))

    def _waiting_calls(
        self,
        run: Export,
        contracts: Sequence[Contract | None],
        unfinished: Sequence[e.ActivityScheduled],
    ) -> Iterator[Problem]:
        calls = {call.step: call for call in unfinished if call.name in self.app.activities}
        for turn, caller in zip(run.turns if calls else (), contracts, strict=False):
            for call in turn.events:
                if isinstance(call, e.ActivityScheduled) and call.step in calls:
                    old = self._of_activity(caller, run, call.name, turn.at)
                    if old and self.comparison(old, run.type, "activity", call.name):
                        yield from self._waiting_call(run, old, call)

    def _waiting_call(self, run: Export, old: Contract, call: e.ActivityScheduled) -> list[Problem]:
        name, activity = call.name, self.app.activities[call.name]
        problems = self.stored_data(
            old,
            run.type,
            "activity",
            name,
            "An unfinished activity",
            lambda comparison: comparison.arguments(call.args, call.keywords),
        )
        queue = old.activities[name].queue
        if queue is not None and queue == call.queue and queue not in {*self._queues, run.queue}:
            cause = f"{name} waits on the queue {queue}, which this build no longer serves."
            cure = f"Until those calls finish, add --queue {queue} to its workers and this check."
            where, now = location_of(activity.fn), activity.queue or run.queue
            problems.append(Problem("dropped queue", run.type, where, cause, cure, queue, now))
        # An export does not say which tokens are out, so assume that any call may have issued one.
        if run.contracts and _issues_tokens(activity.fn):
            problems += self.pending_result(old, run.type, name)
        return problems

    def pending_result(self, old: Contract, type: str, name: str) -> list[Problem]:
        """Return the problems with a result that a token's holder or an old worker will send."""
        comparison = self.comparison(old, type, "activity", name)
        changes = comparison.future_results if comparison else []
        where = "A result may still arrive in its old form"
        return self.report("breaks senders", type, "activity", name, where, changes)

    def _sender_problems(self, old: Contract, definition: Definition) -> list[Problem]:
        key = id(old), definition.name
        if key not in self._senders:
            self._senders[key] = old, list(self._judge_handlers(old, definition))
        return self._senders[key][1]

    def _judge_handlers(self, old: Contract, definition: Definition) -> Iterator[Problem]:
        type, new = definition.name, definition.contract
        # A rollback must not be held up by the handlers of the release that it undoes.
        earlier = [found.contract for found in self._stored["workflow", type]]
        rollback = new in earlier and old in earlier and earlier.index(new) < earlier.index(old)
        for role in _HANDLER_KINDS:
            kind: Kind = "may break callers" if rollback else "breaks senders"
            for name in old.handlers(role):
                if name not in new.handlers(role):
                    cure = (
                        f'If it was renamed, add aliases=["{name}"] to its @{role}. Otherwise keep '
                        "it until these runs have closed."
                    )
                    changes = [Change("This build has no handler for it.", cure, name, "nothing")]
                elif comparison := self.comparison(old, type, role, name):
                    changes = comparison.future_arguments
                else:
                    continue
                where = f"Open runs may still be sent the {role} {name} in its old form"
                yield from self.report(kind, type, role, name, where, changes)


def _function(contract: Contract, role: Role, name: str) -> Function | None:
    match role:
        case "body":
            return contract.body
        case "activity":
            return contract.activities.get(name)
        case "child":
            return contract.children.get(name)
        case _:
            return contract.handlers(role).get(name)


def _issues_tokens(fn: object) -> bool:
    names = getattr(getattr(fn, "__code__", None), "co_names", ())
    return "token" in names or "complete_later" in names
