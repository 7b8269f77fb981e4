"""Check a fault run by comparing the database, the callers' records and the activities' log."""

import importlib
import re
from collections import Counter, defaultdict

import msgspec

from driftway.client import RunFailedError
from driftway.definition import App
from driftway.model import events as e
from driftway.model.blob_references import BlobError
from driftway.model.envelopes import NO_CODEC, blobs_of
from driftway.model.ids import task_key
from driftway.replay import Blocked, Deployment, Execution
from driftway.store.blobs import loading
from tests.e2e.faults.fleet import ROLES, app_of
from tests.e2e.faults.flows import BY_REFERENCE, EMITTING, TOKEN_LENGTH, Effect

FINISH = "every acknowledged start finishes, once, with the answer that its caller heard"
MESSAGES = "every acknowledged message is handled once and in order"
OUTCOME = "each step has one outcome"
COMMIT = "no activity runs before its commit"
COMPATIBLE = "no run meets incompatible code"
REPLAY = "every history replays"
AGREES = "every run's calls and result agree with its history"
UNDO = "a saga is undone if, and only if, it did not complete"
NO_LEFTOVERS = "no task or unread entry is left behind"
STREAM = "a stream has each item once and in order, and its reader sees them all"
BLOBS = "every blob that a run refers to is held for it and can be read"
RULES = (
    BLOBS,
    FINISH,
    MESSAGES,
    OUTCOME,
    COMMIT,
    COMPATIBLE,
    REPLAY,
    AGREES,
    UNDO,
    STREAM,
    NO_LEFTOVERS,
)

POSTGRES_SETTINGS = {
    "track_commit_timestamp": "on",
    "max_wal_size": "128MB",  # It bounds the time that each recovery takes.
}
# A worker's row is deleted when its lease ends, and the checker needs to know what it served.
RECORD_WORKERS = (
    "CREATE TABLE driftway.joined (id uuid PRIMARY KEY, markers text[])",
    """CREATE FUNCTION driftway.record_worker() RETURNS trigger LANGUAGE plpgsql AS $$
       BEGIN INSERT INTO driftway.joined VALUES (NEW.id, NEW.markers) ON CONFLICT DO NOTHING;
       RETURN NULL; END $$""",
    """CREATE TRIGGER record_worker AFTER INSERT ON driftway.workers
       FOR EACH ROW EXECUTE FUNCTION driftway.record_worker()""",
)
_PAGE = """
SELECT r.id::text, coalesce(r.chain, r.id)::text AS chain, r.generation, r.workflow_id, r.type,
       r.marker, r.status, r.outcome, r.block, r.parent::text, r.seq, r.base_seq,
       extract(epoch FROM r.closed_at)::float8 AS closed_at, t.*,
       ARRAY(SELECT (b.last_cursor, b.generation, b.step, b.attempt, b.items)
             FROM driftway.stream_batches b WHERE b.run_id = coalesce(r.chain, r.id)
             ORDER BY b.last_cursor) AS batches
FROM (SELECT * FROM driftway.runs WHERE id > $1 ORDER BY id LIMIT 2000) r, LATERAL (
    SELECT array_agg(h.seq ORDER BY h.seq) AS seqs, array_agg(h.events ORDER BY h.seq) AS turns,
           array_agg(extract(epoch FROM h.at)::float8 ORDER BY h.seq) AS times,
           array_agg(h.worker::text ORDER BY h.seq) AS workers,
           array_agg(h.turn_id ORDER BY h.seq) AS turn_ids,
           array_agg(extract(epoch FROM CASE WHEN current_setting('track_commit_timestamp')::bool
                     THEN pg_xact_commit_timestamp(h.xmin) END)::float8 ORDER BY h.seq) AS commits
    FROM driftway.history h
    WHERE h.run_id = coalesce(r.chain, r.id) AND h.seq > r.base_seq AND h.seq <= r.seq
) t ORDER BY r.id
"""
_LEFT = "SELECT key FROM driftway.tasks UNION ALL SELECT run_id || ' ' || body FROM driftway.inbox"
_HELD = """
SELECT replace(blob::text, '-', '') FROM driftway.blob_references
WHERE holder = $1 AND generation >= $2
"""
_OPENING = (e.ActivityScheduled, e.TimerStarted, e.ChildStarted)
_CLOSING = (e.Outcome, e.TimerFired, e.TimerCancelled)
_TOKEN = re.compile(f"[0-9a-f]{{{TOKEN_LENGTH}}}")


class Checker:
    def __init__(self, load, folder):
        self.violations = defaultdict(list)
        """The violations found, by rule."""
        self.counts = Counter()
        """How much there was to check."""
        self._load = load
        self._apps = {build: App.of(importlib.import_module(app_of(build))) for build in "ab"}
        self._effects = defaultdict(list)
        for file in folder.glob("effects-*.jsonl"):
            # A worker that is killed may leave half a line, of an effect that returned nothing.
            whole = file.read_bytes().rpartition(b"\n")[0]
            for effect in msgspec.json.Decoder(Effect).decode_lines(whole):
                self._effects[effect.key].append(effect)
        self._chains = Counter()
        self._children = {}
        self._child_outcomes_in_parents = {}

    def _require(self, holds, rule, run, what):
        if not holds:
            self.violations[rule].append(f"{run}: {what}"[:500])

    def _lost(self, what, at):
        """Whether something that is missing is from a time that a promoted replica may lack."""
        if lost := self._load.losses.cover(at):
            self.counts[f"{what} lost with a primary"] += 1
        return lost

    async def check(self, database):
        rows = await database.fetch("SELECT id::text, markers FROM driftway.joined")
        self._served = dict(map(tuple, rows))
        after = "00000000-0000-0000-0000-000000000000"
        while rows := await database.fetch(_PAGE, after):
            for row in rows:
                try:
                    await self._load_blobs(database, row)
                except BlobError as error:
                    self.violations[BLOBS].append(f"{row['workflow_id']}: {error}")
                    self._chains[row["workflow_id"]] += 1
                else:
                    self._check_run(row)
            after = rows[-1]["id"]
        for id, start in self._load.acknowledged.items():
            if self._chains[id] or not self._lost("starts", start.at):
                self._require(self._chains[id] == 1, FINISH, id, f"it has {self._chains[id]} runs")
        for id in self._children.keys() | self._child_outcomes_in_parents.keys():
            ended, in_parent = self._children.get(id), self._child_outcomes_in_parents.get(id)
            self._require(
                ended == in_parent, OUTCOME, id, f"it ended in {ended}, its parent has {in_parent}"
            )
        for key, effects in self._effects.items():
            lost = all(self._lost("activity calls", effect.at) for effect in effects)
            self._require(lost, COMMIT, key, "it ran, and no history has it")
        for reply in self._load.wrong_replies:
            self.violations[MESSAGES].append(reply)
        for (left,) in await database.fetch(_LEFT):
            self.violations[NO_LEFTOVERS].append(left)

    async def _load_blobs(self, database, row):
        ids = {id for text in row["turns"] or () for id in blobs_of(text)}
        self._values = await loading.load(database, sorted(ids))
        if ids:
            held = {id for (id,) in await database.fetch(_HELD, row["chain"], row["generation"])}
            self._require(ids <= held, BLOBS, row["workflow_id"], f"it does not hold {ids - held}")
            self.counts["blobs"] += len(ids)
            self.counts["deltas"] += sum(bool(value.base) for value in self._values.values())

    def _check_run(self, row):
        name, status = row["workflow_id"], row["status"]
        turns = [NO_CODEC.read(e.decode_events, text, self._values) for text in row["turns"] or ()]
        events = [event for turn in turns for event in turn]
        self.counts["runs"] += 1
        self.counts["turns"] += len(turns)
        self._require(row["outcome"], FINISH, name, f"it is {status}. {row['block'] or ''}")
        numbered = (row["seqs"] or []) == list(range(row["base_seq"] + 1, row["seq"] + 1))
        self._require(numbered, REPLAY, name, f"its turns are numbered {row['seqs']}")
        ends = [event for event in events if isinstance(event, e.Closing)]
        self._require(ends == events[-1:] or not row["outcome"], FINISH, name, f"it ends in {ends}")
        self._check_steps(row, turns)
        self._check_replay(row, turns)
        self._check_agreement(row, events)
        self._check_stream(row, events)
        self.counts["large payloads"] += row["type"] == "Bulk"
        if row["type"] == "Booking" and row["outcome"]:
            called = {event.name for event in events if type(event) is e.ActivityScheduled}
            expected = status != "completed" and "reserve" in called
            self._require(expected == ("release" in called), UNDO, name, f"{status} after {called}")
            self.counts["sagas undone"] += expected
        if status == "continued":
            self.counts["continuations"] += 1
            return
        self._chains[name] += 1
        ending = row["outcome"] and NO_CODEC.read(e.decode_closing, row["outcome"], self._values)
        if row["parent"]:
            self.counts["children"] += 1
            self._children[row["id"]] = ending
        elif (start := self._load.acknowledged.get(name)) and ending:
            self._check_answers(row, start, ending, events)

    def _check_answers(self, row, start, ending, events):
        name, status, received = row["workflow_id"], row["status"], start.received
        self._require(status in start.statuses, FINISH, name, f"it ended in {ending}")
        expected = start.marker in (None, row["marker"])
        self._require(expected, COMPATIBLE, name, f"it has {row['marker']} after the rollout")
        if start.cancelled_at:
            self.counts["cancels"] += 1
            seen = any(type(event) is e.CancelRequested for event in events)
            seen = seen or self._lost("cancels", start.cancelled_at)
            self._require(seen, MESSAGES, name, "its cancel is not in history")
        if status == "completed":
            result = msgspec.json.decode(ending.result)
            self._require(start.expected in (None, result), FINISH, name, f"it gave {result}")
            heard = received == result
            self._check_messages(name, start, result)
        else:
            result, heard = status, isinstance(received, RunFailedError)
        # The caller may have heard how it ended on the lost primary, before it ended again.
        heard = heard or (
            start.received_at < row["closed_at"] and self._lost("results", start.received_at)
        )
        self._require(heard, FINISH, name, f"it gave {result}, its caller received {received!r}")

    def _check_messages(self, name, start, result):
        for sender, sent in start.sent.items():
            self.counts["messages"] += len(sent)
            handled = [message for message in result if message.startswith(sender)]
            kept = [
                message
                for message, at in sent.items()
                if message in handled or not self._lost("messages", at)
            ]
            odd = sorted(set(kept) ^ set(handled))
            self._require(handled == kept, MESSAGES, name, f"{odd} differ; handled {handled}")

    def _check_agreement(self, row, events):
        """Check the values that a run passed on, which a replay does not compare."""
        name, tokens, earlier, messages = row["workflow_id"], set(), [], []

        def compare(gave, expected):
            odd = sorted(set(gave) ^ set(expected))
            self._require(gave == expected, AGREES, name, f"{odd} differ in {gave}")

        for event in events:
            match event:
                case e.ActivityCompleted():
                    tokens.add(str(msgspec.json.decode(event.result)))
                case e.ActivityScheduled() if row["type"] != "Bulk" and event.name != "measure":
                    unknown = set(_TOKEN.findall(bytes(event.args).decode())) - tokens
                    self._require(not unknown, AGREES, name, f"no activity gave it {unknown}")
                case _ if row["type"] not in ("Mailbox", "Ledger"):
                    pass
                case e.WorkflowStarted():
                    earlier = msgspec.json.decode(event.args)[0]
                case e.SignalReceived() | e.UpdateReceived():
                    messages += msgspec.json.decode(event.args)
                case e.UpdateCompleted():
                    reply = msgspec.json.decode(event.result)
                    compare(reply, messages[: len(reply)])
                case e.WorkflowCompleted():
                    compare(msgspec.json.decode(event.result), earlier + messages)

    def _check_stream(self, row, events):
        name, cursors, emitted = row["workflow_id"], [], defaultdict(lambda: defaultdict(list))
        for last, generation, step, attempt, text in row["batches"]:
            values = msgspec.json.decode(text)
            cursors += range(last - len(values) + 1, last + 1)
            if generation == row["generation"]:
                emitted[step][attempt] += values
                self.counts["stream items"] += len(values)
        if not row["outcome"]:
            return
        if row["type"] in ("Mailbox", "Ledger"):
            messages = (e.SignalReceived, e.UpdateReceived)
            taken = [msgspec.json.decode(m.args)[0] for m in events if isinstance(m, messages)]
            items = emitted[None][None]
            # A run that continues as new passes its last messages on, and does not handle them.
            expected = taken[: len(items)] if row["status"] == "continued" else taken
            self._require(items == expected, STREAM, name, f"it emitted {items} for {taken}")
        # An activity or a reader can outlast the primary that held its items.
        if self._load.losses.overlap(row["times"][0], row["closed_at"]):
            return
        calls = {event.step: event.name for event in events if type(event) is e.ActivityScheduled}
        for event in events:
            if type(event) is e.ActivityCompleted and calls.get(event.step) in EMITTING:
                attempts, token = emitted[event.step], msgspec.json.decode(event.result)
                last = "".join(attempts[max(attempts, default=0)])
                self._require(last == token, STREAM, name, f"{token} came with {dict(attempts)}")
        start = self._load.acknowledged.get(name)
        if start and start.streamed is not None and row["status"] != "continued":
            self.counts["streams followed"] += 1
            lost = self._load.losses.overlap(start.at, max(start.received_at, row["closed_at"]))
            saw = start.streamed
            self._require(saw == cursors or lost, STREAM, name, f"{saw} was read of {cursors}")

    def _check_steps(self, row, turns):
        name, marker = row["workflow_id"], None
        opened, outcomes = defaultdict(list), defaultdict(list)
        for index, events in enumerate(turns):
            for event in events:
                if isinstance(event, e.WorkflowStarted | e.WorkflowUpgraded):
                    marker = event.compatibility
                    self.counts["upgrades"] += type(event) is e.WorkflowUpgraded
                elif isinstance(event, _OPENING):
                    opened[event.step].append((event, index, marker))
                elif isinstance(event, _CLOSING):
                    outcomes[event.step].append(event)
                self.counts["patches taken"] += type(event) is e.VersionMarkerRecorded
            if worker := row["workers"][index]:
                served = self._served[worker]
                fits = marker in served or "*" in served
                self._require(fits, COMPATIBLE, name, f"a worker for {served} moved it on {marker}")
        for step in opened.keys() | outcomes.keys():
            openings, ended = opened[step], outcomes[step]
            self.counts["steps"] += 1
            once = len(openings) == 1 and (len(ended) == 1 or (not ended and not row["outcome"]))
            self._require(once, OUTCOME, name, f"step {step} began {len(openings)} times: {ended}")
            if openings and type(openings[0][0]) is e.ActivityScheduled:
                self._check_effects(row, *openings[0], ended)
            elif openings and ended and type(ended[0]) is e.ChildClosed:
                self._child_outcomes_in_parents[openings[0][0].run_id] = ended[0].outcome

    def _check_effects(self, row, call, turn, marker, outcomes):
        if call.name in BY_REFERENCE:
            return
        key = task_key(row["chain"], row["generation"], call.step, row["turn_ids"][turn])
        committed_at = row["commits"][turn]
        effects = self._effects.pop(key, [])
        self.counts["effects"] += len(effects)
        self.counts["effects repeated"] += max(len(effects) - 1 - (call.name == "flaky"), 0)
        asked = (call.name, *msgspec.json.decode(call.args))
        for effect in effects:
            ran = (effect.name, effect.given)
            self._require(ran == asked, COMMIT, key, f"{ran} ran, and history has {asked}")
            early = committed_at is not None and effect.at < committed_at
            self._require(not early, COMMIT, key, f"ran at {effect.at}, committed {committed_at}")
            self.counts["effects timed"] += committed_at is not None
            # An upgrade also moves the run's waiting tasks to the new compatibility marker.
            fits = any(map(ROLES[effect.worker].serves, (marker, row["marker"])))
            self._require(fits, COMPATIBLE, key, f"{effect.worker} ran it on {marker}")
        for outcome in outcomes:
            if type(outcome) is e.ActivityCompleted:
                token = msgspec.json.decode(outcome.result)[:TOKEN_LENGTH]
                made = token in {effect.token for effect in effects}
                self._require(made, OUTCOME, key, "no execution gave its recorded result")

    def _check_replay(self, row, turns):
        definition = self._apps[row["marker"]].workflows[row["type"]]
        execution = Execution(definition, Deployment())
        try:
            execution.replay_all(map(e.Turn, row["times"] or (), turns))
        except Blocked as blocked:
            self.violations[REPLAY].append(f"{row['workflow_id']}: {blocked}")
        finally:
            execution.discard()
