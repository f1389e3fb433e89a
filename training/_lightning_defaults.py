"""Keeps a Lightning Trainer that asks for one device out of the world of all workers.

The launcher sets the default of `num_nodes`. With that, a `Trainer(devices=1)` that only rank 0
makes, as to test after `fit`, would wait for the other machines for good. Needs only the standard
library of Python 3.8.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any


def adapt_trainer(module: Any) -> None:
    """Wrap `Trainer.__init__`, given the module that defines Trainer."""
    # The launcher sets both. One alone is the user's.
    if not {"PL_TRAINER_NUM_NODES", "LT_NUM_NODES"} <= os.environ.keys():
        return
    init = module.Trainer.__init__

    @functools.wraps(init)
    def adapted_init(*args: Any, **options: Any) -> None:
        strategy = options.get("strategy")
        is_alone = _is_one(options.get("devices")) and strategy in (None, "auto")
        if is_alone or _is_horovod(strategy):
            options.setdefault("num_nodes", 1)
        init(*args, **options)

    module.Trainer.__init__ = adapted_init


def _is_horovod(strategy: Any) -> bool:
    """Return whether Lightning 1 will use Horovod, with which it refuses any `num_nodes`."""
    if strategy is None:
        has_strategy = any(name.endswith(".strategies.horovod") for name in list(sys.modules))
        return has_strategy and "HOROVOD_RANK" in os.environ
    return bool(getattr(strategy, "strategy_name", strategy) == "horovod")


def _is_one(devices: Any) -> bool:
    """Return whether this names one device, as 1, "1", "0," and [0] do."""
    if isinstance(devices, str) and "," in devices:
        return "," not in devices.strip(", ")
    return len(devices) == 1 if hasattr(devices, "append") else devices in (1, "1")
