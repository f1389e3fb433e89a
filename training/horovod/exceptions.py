"""Horovod's exceptions, and the errors for what is not provided."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

_INSTEAD = dict.fromkeys(("start_timeline", "stop_timeline"), "use torch.profiler")


class HorovodInternalError(RuntimeError):
    """An exchange between the workers failed."""


class BrokenGroup(HorovodInternalError):
    """The failure came from torch, so the process group cannot be used again."""


class MismatchError(HorovodInternalError, ValueError):
    """The ranks' calls do not fit together. All get this error, and no tensor has been changed."""


class NotInitialized(ValueError):
    def __init__(self, message: str = "Horovod has not been initialized; call hvd.init() first"):
        super().__init__(message)


class HorovodVersionMismatchError(ImportError):
    """Raised only by a real Horovod, when it was built for another release of a framework."""

    def __init__(self, name: str, version: str, installed_version: str) -> None:
        super().__init__(get_version_mismatch_message(name, version, installed_version))
        self.name, self.version, self.installed_version = name, version, installed_version


class HostsUpdatedInterrupt(RuntimeError):
    """The set of workers is about to change."""

    def __init__(self, skip_sync: bool = False) -> None:
        super().__init__("the set of workers is about to change")
        self.skip_sync = skip_sync


def get_version_mismatch_message(name: str, version: str, installed_version: str) -> str:
    """A real Horovod's other modules import this from here."""
    return f"Horovod was built for {name} {installed_version}, and this is {version}: reinstall it"


@contextmanager
def exchanging() -> Iterator[None]:
    try:
        yield
    except HorovodInternalError:
        raise
    except RuntimeError as error:
        raise BrokenGroup(str(error)) from error


def missing_name(module: str, name: str) -> AttributeError:
    advice = _INSTEAD.get(name, "docs/horovod.md lists what it has")
    return AttributeError(f"gpulaunch does not provide {module}.{name}; {advice}")


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"gpulaunch does not provide Horovod's {what}")
