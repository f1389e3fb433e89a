"""HorovodRunner. Its signatures have no annotations, because its own tests compare them."""

import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ....errors import UsageError
from ... import _aliases
from . import _IS_WORKER, _MARK

_VERBOSITIES = ("all", "log_callback_only")
_ALONE = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1"}
_ALONE |= {f"HOROVOD_{among}RANK": "0" for among in ("", "LOCAL_", "CROSS_")}
_ALONE |= {f"HOROVOD_{among}SIZE": "1" for among in ("", "LOCAL_", "CROSS_")}


class HorovodRunner:
    """Runs a function on `np` processes: on the job that GPULAUNCH_JOB names, or else here.

    0 takes every slot. A negative number always means this computer, and -1 this very process.
    """

    def __init__(self, *, np, driver_log_verbosity="log_callback_only"):  # type: ignore[no-untyped-def]
        if not isinstance(np, int) or isinstance(np, bool):
            raise UsageError(f"np must be a whole number, not {np!r}")
        if driver_log_verbosity not in _VERBOSITIES:
            raise UsageError(
                f"driver_log_verbosity is {' or '.join(_VERBOSITIES)}, not {driver_log_verbosity!r}"
            )
        self.num_processor = np
        self.driver_log_verbosity = driver_log_verbosity

    def run(self, main, **kwargs):  # type: ignore[no-untyped-def]
        """Call `main(**kwargs)` on every process, and return rank 0's result."""
        # Imported late, because workers import this module and need none of the launcher.
        from ....calls.payload import Call
        from ... import _runners
        from ..._session import session

        np, wanted = self.num_processor, Call(main, (), kwargs, every_result=False)
        if np == -1 and session.listing is None:
            return _call_in_process(main, kwargs)
        env = {_IS_WORKER: "1"}
        return _runners.call(wanted, abs(np) or None, self._show, env, is_local=np < 0)[0]

    def _show(self, source: str, lines: Sequence[str]) -> None:
        from ....lines import printable

        shows_all = self.num_processor < 0 or self.driver_log_verbosity == "all"
        for line in lines:
            if (message := _message_in(line)) is not None:
                sys.stdout.write(printable(message) + "\n")
            elif shows_all:
                sys.stdout.write(f"[{source}] {line}\n")
        sys.stdout.flush()


def _message_in(line: str) -> str | None:
    """It may follow the unfinished line of a progress bar."""
    _, mark, rest = line.partition(f'{_MARK}"')
    try:
        return str(json.loads(f'"{rest}')) if mark else None
    except ValueError:
        return None


def _call_in_process(main: Callable[..., Any], kwargs: Mapping[str, Any]) -> Any:
    from ..._local_call import free_port

    _aliases.install()
    ours = _ALONE | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    before = {name: os.environ[name] for name in ours if name in os.environ}
    os.environ.update(ours)
    try:
        return main(**kwargs)
    finally:
        for name in ours:
            os.environ.pop(name, None)
        os.environ.update(before)
