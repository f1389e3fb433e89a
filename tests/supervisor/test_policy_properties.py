"""What the recovery policy promises about money and data, whatever happens in whatever order.

The world keeps its own books, from the actions alone, and never reads the policy's reasons.
"""

import math
import random
from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from gpulaunch.runs import policy_state
from gpulaunch.runs.policy_state import PolicyState, Rules
from gpulaunch.supervisor.policy import actions, events
from gpulaunch.supervisor.policy.decide import decide

CRASH = policy_state.Failure(1, "rank 0 failed")


class World:
    def __init__(self, rules, deadline, seed):
        self.rules, self.state, self.dice = rules, PolicyState(rules), random.Random(seed)
        self.now = 1000
        self.tick = (
            events.Tick(self.now + deadline, self.now + deadline + 60)
            if deadline
            else events.Tick()
        )
        self.pending, self.unanswered, self.end = [], None, None
        self.billing, self.condemned, self.silent, self.unsaved = set(), set(), set(), set()
        self.workers, self.is_asked, self.is_halted = (), False, False
        self.stop_times = {}
        self.launches = self.crashes = 0
        self.has_succeeded = False
        self.tell(events.Opened(self.tick))

    def tell(self, event):
        self.state, taken = decide(self.state, event, self.now)
        for action in taken:
            assert not self.end, "nothing follows the end"
            self.check(action)
            if isinstance(
                action,
                actions.Rent
                | actions.Prepare
                | actions.PrepareAttempt
                | actions.Drain
                | actions.Release,
            ):
                self.pending.append(action)
        assert self.billing <= self.state.members.keys(), "a machine that bills is never forgotten"
        if self.workers and self.tick.end and self.now >= self.tick.end:
            assert self.is_halted, "no worker outlives the deadline"
        if any(self.now >= self.stop_times.get(key, math.inf) for key in self.workers):
            assert self.is_asked or self.is_halted, "no worker trains into the margin of a notice"

    def check(self, action):
        is_late = self.tick.ask and self.now >= self.tick.ask
        assert not (is_late and isinstance(action, actions.Rent | actions.Launch))
        match action:
            case actions.Rent(indexes):
                assert self.unanswered in (None, indexes), "a second order could rent a second set"
            case actions.Launch(machines):
                assert not self.workers, "two attempts would write the same checkpoint"
                assert set(machines) <= self.billing - self.condemned - self.silent
                assert self.crashes <= self.rules.max_restarts
                self.launches += 1
                assert self.launches <= 1 + self.crashes + self.rules.max_recoveries
                self.workers, self.is_asked, self.is_halted = machines, False, False
                self.unsaved |= set(machines)
            case actions.PrepareAttempt(machines):
                assert set(machines) <= self.billing - self.condemned - self.silent
            case actions.Release(machines):
                assert not set(machines) & (self.unsaved - self.silent), "it has a checkpoint"
                if not self.rules.may_destroy:
                    assert set(machines) <= self.condemned, "the user's own host is theirs"
            case actions.AskToStop():
                self.is_asked = True
            case actions.Halt():
                self.is_halted = True
            case actions.End(failure):
                assert not self.workers and (failure is None) == self.has_succeeded
                self.end = action

    def answer(self, action):
        luck = self.dice.random()
        match action:
            case actions.Rent(indexes) if luck < 0.3 and indexes:
                self.unanswered = None if luck < 0.2 else indexes
                return events.Refused("no", no_capacity=luck < 0.2)
            case actions.Rent(indexes):
                first = range(self.rules.max_machines + self.rules.spares)
                made = {f"m{index}": index for index in indexes or first}
                self.billing |= made.keys()
                self.unanswered = None
                return events.Rented(made, 0)
            case actions.Prepare(machines):
                members = self.state.members
                indexes = tuple(members[key].index for key in machines if key in members)
                return events.Prepared(indexes, CRASH if luck < 0.1 and self.launches else None)
            case actions.PrepareAttempt(machines):
                return events.AttemptPrepared(machines)
            case actions.Drain(machines):
                self.unsaved -= set(machines if luck > 0.2 else ())
                return events.Drained(machines if luck > 0.2 else ())
            case actions.Release(machines):
                self.billing -= set(machines)
                return events.Released(machines)

    def fault(self):
        key = self.dice.choice(sorted(self.billing - self.silent) or ["none"])
        if (kind := self.dice.randrange(5)) == 4:
            return events.Suspected(key, self.dice.random() < 0.5)
        if kind == 0:
            self.silent.add(key)
            return events.Lost(key, events.SILENT, "it is silent")
        self.condemned.add(key)
        if kind == 1:
            self.unsaved.discard(key)
            return events.Lost(key, events.GONE, "it is gone")
        if kind == 3:
            return events.Faulty(key, "a GPU is broken")
        stop_at = self.stop_times.setdefault(key, self.now + self.dice.choice([0, 90]))
        return events.Noticed(key, self.now + 120, stop_at=stop_at)

    def ending(self):
        self.workers = ()
        if self.is_halted or self.is_asked:
            return events.Ended(is_cut_off=self.is_halted, was_asked=self.is_asked)
        self.has_succeeded = self.dice.random() < 0.2
        self.crashes += not self.has_succeeded
        return events.Ended(None if self.has_succeeded else CRASH)

    def step(self):
        self.now += self.dice.choice([1, 1, 10, 70])
        luck = self.dice.random()
        if luck < 0.12:
            return self.tell(self.fault())
        if self.workers and luck < (0.5 if self.is_asked or self.is_halted else 0.15):
            return self.tell(self.ending())
        if self.pending and luck < 0.9:
            return self.tell(self.answer(self.pending.pop(self.dice.randrange(len(self.pending)))))
        return self.tell(self.tick)


@st.composite
def rules(draw):
    least, spare, restarts = (draw(st.integers(low, 3)) for low in (1, 0, 0))
    own = draw(st.booleans())
    base = Rules(least, least + spare, restarts, draw(st.integers(0, 6)), 600, own, own)
    return replace(base, spares=draw(st.integers(0, 2)), prepares_ahead=draw(st.booleans()))


@settings(max_examples=100)
@given(rules(), st.sampled_from([None, 200, 900]), st.integers(0, 10**6))
def test_a_run_that_never_saves_ends_within_its_budgets_and_loses_nothing(rules, deadline, seed):
    world = World(rules, deadline, seed)
    for _ in range(2000):
        if world.end:
            return
        world.step()
    raise AssertionError(f"the run goes on for ever: {world.state}")
