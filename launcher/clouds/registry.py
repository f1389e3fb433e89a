"""The clouds by name. Each is imported only when it is used."""

from ..errors import UsageError
from ..spec.settings import CLOUDS
from .base import Cloud


def get(name: str) -> Cloud:
    if name == "local":
        from .local import LocalCloud

        return LocalCloud()
    if name == "hosts":
        from .hosts import HostsCloud

        return HostsCloud()
    raise UsageError(f"there is no cloud called {name!r}", f"The clouds are: {', '.join(CLOUDS)}.")


def every() -> list[Cloud]:
    return [get(name) for name in CLOUDS]
