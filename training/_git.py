"""Lets a script's `git rev-parse HEAD` find the run's commit, though `.git` is not synced.

Needs only the standard library of Python 3.8.
"""

from __future__ import annotations

import os
import shutil
from shlex import quote

# A whole repository without its objects would mislead the tools that ask git for more than this.
_WRAPPER = """\
#!/bin/sh
if [ "$1" = -C ] && CDPATH= cd -- "$2" 2>/dev/null; then shift 2; fi
case "$* $(pwd -P)/" in
  "rev-parse "*"HEAD "{workdir}/*)
    GIT_CEILING_DIRECTORIES={parent} {git} rev-parse --git-dir >/dev/null 2>&1 ||
      export GIT_DIR={folder}
esac
exec {git} "$@"
"""


def answer_rev_parse(folder: str) -> None:
    """Make `folder` a repository that has only the commit's id, and put its wrapper on PATH."""
    commit, git = os.environ.get("GPULAUNCH_GIT_COMMIT", ""), shutil.which("git")
    if len(commit) != 40 or not git:
        return
    for name in ("objects", "refs", "bin"):
        os.makedirs(os.path.join(folder, name), exist_ok=True)
    with open(os.path.join(folder, "HEAD"), "w") as file:
        file.write(f"{commit}\n")
    workdir, wrapper = os.getcwd(), os.path.join(folder, "bin", "git")
    paths = {"workdir": workdir, "parent": os.path.dirname(workdir), "git": git, "folder": folder}
    with open(wrapper, "wb") as script:
        script.write(os.fsencode(_WRAPPER.format(**{k: quote(v) for k, v in paths.items()})))
    os.chmod(wrapper, 0o755)
    # Just before git's own folder, so that an environment's stays first.
    search = os.get_exec_path()
    at = next((n for n, path in enumerate(search) if os.path.join(path, "git") == git), 0)
    os.environ["PATH"] = os.pathsep.join([*search[:at], os.path.dirname(wrapper), *search[at:]])
