"""Starts the tests marked `long` first, so that no worker is left alone with one at the end."""

import os

import pytest


@pytest.hookimpl(trylast=True)  # After the selection.
def pytest_collection_modifyitems(items):
    """xdist's `worksteal` gives each worker an equal run of the list, in order."""
    workers = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
    if workers == 1:
        return
    long = [item for item in items if item.get_closest_marker("long")]
    rest = [item for item in items if not item.get_closest_marker("long")]
    ordered = []
    for worker in range(workers):
        share = (len(items) - len(ordered)) // (workers - worker)
        first = long[worker::workers]
        others = max(share - len(first), 0)
        ordered += first + rest[:others]
        del rest[:others]
    items[:] = ordered + rest
