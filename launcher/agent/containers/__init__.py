"""A machine's container: its engine, its image, and running scripts in it.

The agent stays outside. `plan/container.py` wraps a script in a call of `enter.py`. Workers are the
login user's, so ending them, stacks and the check for open checkpoint files work as without a
container. Only set-up is root's.
"""
