"""The state machine for a run in a worker. These tests need no server."""

import random

import pytest

from driftway.worker.workflows.state import InvalidTransitionError, RunState, RunStateMachine


def loading():
    run = RunStateMachine()
    run.wake()
    assert run.schedule(cached=False, accepting=True) is RunState.LOADING
    run.begin_load()
    return run


def committing(*results):
    run = loading()
    run.caught_up(inbox_complete=True)
    for result in results:
        run.add_result(result)
    run.took_turn()
    return run


def test_a_turn_takes_every_result_that_arrived_before_it_and_the_next_needs_no_load():
    run = committing("a", "b")
    run.add_result("c")
    assert run.committed() == ["a", "b"]
    assert run.schedule(cached=True, accepting=True) is RunState.READY
    assert run.results == ["c"]


def test_a_lost_race_keeps_results_in_order_and_loads_again():
    run = committing("a")
    run.add_result("b")
    run.restart(whole_inbox=True)
    assert run.schedule(cached=False, accepting=True) is RunState.LOADING
    assert (run.results, run.needs_whole_inbox) == (["a", "b"], True)


def test_a_draining_worker_commits_results_but_leaves_wake_ups_to_others():
    run = committing()
    run.add_result("a")
    run.committed()
    assert run.schedule(cached=True, accepting=False) is RunState.READY
    run.took_turn()
    run.wake()
    run.committed()
    assert run.schedule(cached=True, accepting=False) is RunState.RELEASED
    assert run.woken


@pytest.mark.parametrize("event", ["took_turn", "committed", "resume_replay", "restart"])
def test_an_event_that_cannot_follow_a_load_is_refused(event):
    run = loading()
    with pytest.raises(InvalidTransitionError):
        getattr(run, event)()
    assert run.state is RunState.LOADING


class Simulation:
    """Drives one run at random, and tracks separately what the run is owed."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.run = RunStateMachine()
        self.delivered, self.stored = [], []
        self.owed_load = self.owed_turn = self.saw_whole_inbox = False
        self.wake()

    def coin(self):
        return self.random.random() < 0.5

    def wake(self):
        forced = self.coin()
        self.run.wake(forced)
        self.owed_load = True
        self.owed_turn |= forced

    def interrupt(self):
        if self.random.random() < 0.15:
            self.wake()
        if self.random.random() < 0.15:
            self.delivered.append(len(self.delivered))
            self.run.add_result(self.delivered[-1])

    def step(self):
        run, accepting = self.run, self.random.random() < 0.9
        match run.state:
            case RunState.IDLE:
                state = run.schedule(cached=self.coin(), accepting=accepting)
                if self.owed_load:
                    assert state is RunState.LOADING or (run.woken and not accepting)
            case RunState.LOADING:
                assert run.begin_load() or not self.owed_turn
                self.owed_load = False
                self.interrupt()
                self.finish_load()
            case RunState.WAITING_TO_REPLAY:
                run.resume_replay()
            case RunState.READY:
                assert self.saw_whole_inbox or not run.inbox_complete
                self.random.choice([self.turn, self.turn, self.turn, run.restart, run.refuse])()
            case RunState.COMMITTING:
                self.random.choice([self.commit, self.commit, run.restart, run.refuse])()
            case RunState.REFUSING:
                self.random.choice([run.restart, self.give_up])()

    def finish_load(self):
        run, choice = self.run, self.random.randrange(8)
        if choice == 0:
            run.found_more_history(has_replay_slot=self.coin())
        elif choice == 1:
            self.random.choice([run.refuse, self.give_up])()
        elif choice == 2 and not run.needs_turn:
            run.found_nothing()
        else:
            self.saw_whole_inbox = self.coin()
            run.caught_up(inbox_complete=self.saw_whole_inbox)
            self.owed_turn &= self.owed_load

    def turn(self):
        self.run.took_turn()
        self.saw_whole_inbox = False
        assert self.run.results == []

    def commit(self):
        self.stored += self.run.committed()

    def give_up(self):
        self.stored += self.run.give_up()


def test_no_result_or_wake_up_is_lost_and_timers_fire_only_after_a_complete_load():
    states = set()
    for seed in range(1000):
        simulation = Simulation(seed)
        run = simulation.run
        while run.state is not RunState.RELEASED:
            simulation.interrupt()
            simulation.step()
            states.add(run.state)
            assert simulation.stored + run.committing + run.results == simulation.delivered, seed
            assert run.state is RunState.COMMITTING or not run.committing, seed
        assert simulation.stored == simulation.delivered, seed
    assert states == set(RunState)
