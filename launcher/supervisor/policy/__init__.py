"""The recovery policy: a pure function from events to actions. It has no I/O or clock.

The state is recorded before the actions start, and each action is safe to repeat. Machines join
under an unused index and are renumbered at a launch. So one can be rented while the one that it
replaces still runs.
"""
