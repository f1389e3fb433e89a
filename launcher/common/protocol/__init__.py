"""The types of the messages between the launcher, the agent and a run's daemons.

A message is JSON, so its type is a `TypedDict`. `frames` has the envelope; each other module has
the arguments and results of one group of operations. `remote/client.py` lists the operations.
"""
