"""A check that the deepspeed launcher needs: it exits 0 if its workers' parent is killed."""

from collections.abc import Sequence

from ...cluster.commands import ExitStatus
from ...errors import CommandError
from ...parallel import combine
from ..logs import LogFollower


def check_workers_finished(followers: Sequence[LogFollower], workers: Sequence[int]) -> None:
    """Raise if deepspeed has succeeded on a machine whose workers did not all finish."""
    errors: dict[int, Exception] = {}
    for follower in followers:
        finished = [end for end in follower.exits if end.was_asked or not end.was_stopped]
        if follower.exit_status == ExitStatus(0) and len(finished) < workers[follower.index]:
            errors[follower.index] = CommandError("deepspeed ended before its workers had finished")
    if errors:
        raise combine(errors)
