"""The recovery policy: a pure function from events to actions. It has no I/O or clock."""
