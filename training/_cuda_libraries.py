"""Prints LD_LIBRARY_PATH, with the CUDA libraries of this Python's wheels ahead of their rivals.

Cloud images put their own cuDNN and cuBLAS on that path, where they win over those that an
installed torch was built with. Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import glob
import os
import sys


def main() -> None:
    path = os.environ["LD_LIBRARY_PATH"]
    rivals = {name for folder in filter(None, path.split(":")) for name in _libraries(folder)}
    found = (sorted(glob.glob(f"{glob.escape(root)}/nvidia/*/lib")) for root in sys.path if root)
    wheels = next(filter(None, found), [])
    print(":".join([*(folder for folder in wheels if rivals & _libraries(folder)), path]))


def _libraries(folder: str) -> set[str]:
    return set(map(os.path.basename, glob.glob(f"{glob.escape(folder)}/lib*.so*")))


if __name__ == "__main__":
    main()
