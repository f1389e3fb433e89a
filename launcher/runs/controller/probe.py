"""Describes the Python that runs it. It is sent as text, so it imports nothing of ours."""

import hashlib
import importlib.util
import json
import os
import platform
import sys
from collections.abc import Iterable
from typing import Any

REPORT = "gpulaunch python "


def describe(packages: "Iterable[str]" = (), suffixes: "Iterable[str]" = ()) -> "dict[str, Any]":
    """Return the fields of a `Python`. The digest is of the packages' files that end so."""
    files = {}
    for package in packages:
        found = importlib.util.find_spec(package)
        root = os.path.dirname(found.origin) if found and found.origin else ""
        for parent, _, names in os.walk(root) if root else ():
            for path in (os.path.join(parent, n) for n in names if n.endswith(tuple(suffixes))):
                with open(path, "rb") as file:
                    files[package + path[len(root) :]] = file.read()
    return {
        "path": sys.executable,
        "version": platform.python_version(),
        "system": platform.system(),
        "machine": platform.machine(),
        "glibc": platform.libc_ver()[1],
        "digest": digest(files),
    }


def digest(files: "dict[str, bytes]") -> str:
    total = hashlib.sha256()
    for name in sorted(files):
        total.update(f"{name}\0{len(files[name])}\0".encode() + files[name])
    return total.hexdigest()


if __name__ == "__main__":
    del sys.path[0]  # The working folder.
    print(REPORT + json.dumps(describe(sys.argv[1].split(), sys.argv[2].split())))
