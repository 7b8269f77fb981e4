"""Runs generated programs on Driftway's replay engine, with the runs of each one interleaved.

`cached` keeps each run in memory, and saves how things stood halfway through. `resumed`, in a
process with another hash seed, carries on from there. `cold` replays before every turn.
"""

import contextlib
import gc
import io
import json
import math
import sys
from random import Random

import msgspec

from driftway.model import events as ev
from driftway.model.failures import ApplicationError, failure_of
from driftway.replay import Blocked
from tests.replay.driver import START, Run, decoded, signal_of, update_of
from tests.replay.programs import library, world


class Player:
    """Gives one run its inputs, each at its time. It knows only `state` and the run's history."""

    def __init__(self, module, name, cache):
        self.messages, self.name = module.MESSAGES, name
        self.run = Run(module.Generated, cache=cache, run_id=name)
        self.began = START + world.RUNS[name][0]
        self.state = {"sent": 0, "pending": [], "calls": [], "answers": {}}
        self.ending = None

    def save(self):
        return [self.state, self.run.rows, self.run.wake_at, self.ending]

    def restore(self, saved):
        self.state, self.run.rows, self.run.wake_at, self.ending = saved

    def next_input(self):
        """Its time, and the method that gives it."""
        if self.ending is not None:
            return math.inf, None
        if not self.run.rows:
            return self.began, self.start
        due = [(at, self.finish_activity) for at, _ in self.state["pending"][:1]]
        due += [(self.began + at, self.send) for at, *_ in self.messages[self.state["sent"] :][:1]]
        due += [(self.run.wake_at or math.inf, self.turn)]
        return min(due, key=lambda pair: pair[0])

    def step(self):
        self.run.now, give = self.next_input()
        try:
            give()
        except Blocked as blocked:
            self.ending = {"blocked": str(blocked)}

    def start(self):
        order = library.order_for(self.name, world.RUNS[self.name][1])
        args = self.run.definition.interface.signature.encode([order])
        [stored] = msgspec.json.decode(args, type=list[msgspec.Raw])
        self.took(self.run.start(stored).events)

    def finish_activity(self):
        self.turn(ev.decode_delivery(self.state["pending"].pop(0)[1]))

    def send(self):
        id, (_, kind, name, args) = str(self.state["sent"]), self.messages[self.state["sent"]]
        self.state["sent"] += 1
        if kind == "query":
            self.state["answers"][id] = self.run.query(name, *args)
        else:
            self.turn((signal_of if kind == "signal" else update_of)(name, *args, id=id))

    def turn(self, *inputs):
        self.took(self.run.turn(*inputs))

    def took(self, events):
        for reply in self.run.replies:
            done = isinstance(reply, ev.UpdateCompleted)
            refused = isinstance(reply, ev.UpdateRefused)
            answer = decoded(reply.result) if done else "refused" if refused else str(reply.failure)
            self.state["answers"][reply.id] = answer
        if events and isinstance(last := events[-1], ev.Closing):
            result = decoded(last.result) if isinstance(last, ev.WorkflowCompleted) else str(last)
            self.ending = {"result": result, "closed": self.run.now - self.began}
            return  # An activity that is scheduled as its run closes never starts.
        for event in events:
            if isinstance(event, ev.ActivityScheduled):
                self.call(event)

    def call(self, command):
        activity = getattr(library, command.name)
        args, keywords = activity.signature.decode_call(command.args, command.keywords)
        described = world.describe([args, keywords])
        self.state["calls"].append([self.run.now - self.began, command.name, described])
        try:
            result = activity.signature.result.encode(world.finish(activity.fn(*args, **keywords)))
            outcome = ev.ActivityCompleted(command.step, msgspec.Raw(result))
        except ApplicationError as error:
            outcome = ev.ActivityFailed(command.step, failure_of(error))
        ends = self.run.now + world.duration_of(command.name, args[0])
        self.state["pending"].append([ends, ev.to_text(outcome)])
        self.state["pending"].sort(key=lambda pair: pair[0])

    def seen(self):
        ending = self.ending or {"stuck": "It waits, and no input is left."}
        return {**ending, "calls": sorted(self.state["calls"]), "answers": self.state["answers"]}


def play(path, mode):
    module, random = world.load(path), Random(path.name)
    players = [Player(module, name, cache=mode != "cold") for name in world.RUNS]
    halfway = path.with_suffix(".json")
    if mode == "resumed":
        for player, saved in zip(players, json.loads(halfway.read_text()), strict=True):
            player.restore(saved)
    saves = {player: [json.dumps(player.save())] for player in players}
    while (player := min(players, key=lambda p: p.next_input()[0])).next_input()[0] < math.inf:
        player.step()
        if mode == "cached" and player.ending is None:
            saves[player].append(json.dumps(player.save()))
        if random.random() < 0.1:
            gc.collect()
    if mode == "cached":
        chosen = [random.choice(saved[len(saved) // 2 :]) for saved in saves.values()]
        halfway.write_text(f"[{','.join(chosen)}]")
    for player in players:
        player.run.evict()
    return {player.name: player.seen() for player in players}


def observe(path):
    # A program prints only what must never happen, where it has no run left to note it in.
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            runs = play(path, sys.argv[2])
        except Exception as error:
            runs = {"raised": repr(error)}
        gc.collect()
    return runs | ({"printed": printed.getvalue()} if printed.getvalue() else {})


if __name__ == "__main__":
    world.main(observe)
