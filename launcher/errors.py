"""What can go wrong, and the exit status that each kind gives."""

from collections.abc import Mapping


class GpulaunchError(RuntimeError):
    """The launcher, the cloud or a machine failed. Lines after the first give detail and advice."""

    exit_status = 3

    def __init__(self, message: str, *details: str) -> None:
        lines = [line for detail in details for line in detail.split("\n") if detail]
        super().__init__("\n  ".join([message, *lines]))


class UsageError(GpulaunchError, ValueError):
    """The input is wrong."""

    exit_status = 2


class NoSuchJob(UsageError):
    """No job has this `name`."""

    def __init__(self, message: str, *details: str, name: str = "") -> None:
        super().__init__(message, *details)
        self.name = name


class UnreadableRecord(GpulaunchError):
    """A record on the client is damaged, or was written by a later release."""


class SupervisorStuck(GpulaunchError):
    """A run's supervisor hangs, or keeps failing."""


class MachineError(GpulaunchError):
    """A machine cannot be reached, or lost a command."""


class Unreachable(MachineError):
    """The connection to a machine is down, and may come back."""


NO_ANSWER = "NoAnswer"  # The code of a request that never reached the cloud, or got no reply.
NO_CREDENTIALS = "NoCredentials"  # The code of one that there were no credentials to sign.


class CloudError(GpulaunchError):
    """A cloud's service refused a request, or could not be asked. `code` is the cloud's own.

    With `is_denial`, the credentials or their permissions are at fault, and waiting will not help.
    """

    def __init__(
        self, message: str, *details: str, code: str = "", is_denial: bool = False
    ) -> None:
        super().__init__(message, *details)
        self.code = code
        self.is_denial = is_denial


class NoCapacity(CloudError):
    """The machines that were asked for are not to be had now. Nothing was rented."""


class CommandError(GpulaunchError):
    """The user's command ended with a status other than 0."""

    exit_status = 1

    def __init__(self, message: str, *details: str, status: int = 1, output: str = "") -> None:
        super().__init__(message, *details)
        self.status = status
        self.output = output


class CommandTimeout(CommandError, TimeoutError):
    """The user's command did not end in the time allowed."""


class LimitReached(GpulaunchError):
    """A limit on time or cost has been reached."""

    exit_status = 4


class RunCancelled(GpulaunchError):
    """The run was cancelled before it ended."""

    exit_status = 130


class ReleasedElsewhere(GpulaunchError):
    """The job was released by a `down` that could not reach its run, as on another computer."""


class JobError(GpulaunchError):
    """Something failed on some of a job's tasks. `failures` has the error of each, by index."""

    def __init__(self, message: str, failures: Mapping[int, Exception] | None = None) -> None:
        super().__init__(message)
        self.failures = dict(failures or {})
        self.exit_status = max(map(exit_status, self.failures.values()), default=3)


def exit_status(error: BaseException) -> int:
    return error.exit_status if isinstance(error, GpulaunchError) else 3
