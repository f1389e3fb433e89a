"""Where files go in the output folder, so that none overwrites another."""

import itertools


class OutputPaths:
    """The paths that are taken. Letter case does not tell them apart, as on macOS and Windows."""

    def __init__(self) -> None:
        self._files: set[str] = set()
        self._folders: set[str] = set()

    def take(self, wanted: str, machine: int) -> str:
        """Take `wanted`, or if it is not free a path in a folder for the machine, and return it."""
        top, _, rest = wanted.partition("/")
        path = wanted
        for number in itertools.count():
            key = path.casefold()
            parents = set(itertools.accumulate(key.split("/")[:-1], "{}/{}".format))
            if key not in self._files and key not in self._folders and not parents & self._files:
                break
            suffix = f".{number}" if number else ""
            path = f"{top}/machine-{machine}{suffix}/{rest}"
        self._files.add(key)
        self._folders |= parents
        return path
