"""Log folders: one new folder for each run name in each launcher process."""

import threading
from collections.abc import Sequence

from ..parallel import on_all
from .link import Link

_claimed: dict[tuple[str, str], str] = {}
_claiming = threading.Lock()


def logdir(links: Sequence[Link], run_name: str) -> str:
    """The run's folder, chosen on first use and made on each of these machines."""
    first = links[0]
    root = first.cloud.logdir_root(first.machine)
    with _claiming:
        if (root, run_name) not in _claimed:
            _claimed[root, run_name] = first.call("claim_folder", path=f"{root}/{run_name}")
    on_all(links, lambda link: link.call("make_folders", paths=[_claimed[root, run_name]]))
    return _claimed[root, run_name]
