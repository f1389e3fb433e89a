"""Starting Python in the user's folder, without importing from it.

`python -m` and `python -c` look in the current folder first, so a project's `token.py` would stand
in for the standard library's. `python -P` prevents that only from Python 3.11 on.
"""

_LEAVE_FOLDER = "import sys; sys.path[:] = filter(None, sys.path)"
_RUN_MODULE = 'import runpy; runpy.run_module(sys.argv.pop(1), None, "__main__", True)'
# Collecting torch's objects, as they are made and again at the exit, takes a third of its import.
_COLLECT_LESS = "import atexit, gc; gc.set_threshold(100000); atexit.register(gc.freeze)"


def module(name: str) -> list[str]:
    """Return the words that act as `python -m NAME`."""
    return ["python", "-c", f"{_LEAVE_FOLDER}; {_RUN_MODULE}", name]


def launcher(name: str) -> list[str]:
    """As `module`, for one that imports torch only to start workers, and runs no user's code."""
    return ["python", "-c", f"{_LEAVE_FOLDER}; {_COLLECT_LESS}; {_RUN_MODULE}", name]


def code(text: str) -> list[str]:
    """Return the words that act as `python -c TEXT`."""
    # With `exec`, the text may start with `from __future__`.
    return ["python", "-c", f"{_LEAVE_FOLDER}; exec(sys.argv.pop(1))", text]
