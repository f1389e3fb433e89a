"""The scripts that run before the workers: the environment's, the user's set-up, then uv's."""

import hashlib
import os
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path

from ...cluster.connection import Connection
from ...cluster.setup import Setup
from ...common.file_tree import FILE, digest
from ...plan import build, shell, uv
from ...runs.snapshot import Snapshot
from ...spec.conda import is_environment_file
from ...spec.run import RunSpec
from ...spec.text import decode

ENVIRONMENT, SETUP, UV = "environment", "setup", "uv"

# Files whose text names further inputs, and those that `pip install .` reads.
_LISTS = (".txt", ".in", ".sh", ".bash", ".yml", ".yaml")
_PROJECT_FILES = ("pyproject.toml", "setup.py", "setup.cfg", "uv.lock", "poetry.lock")
_UV_FILES = ("pyproject.toml", "uv.lock", "uv.toml", ".python-version")


class SetupScripts:
    """Builds a run's set-up scripts, each with a digest by which a change is noticed."""

    def __init__(
        self, spec: RunSpec, snapshot: Snapshot, containers: Mapping[Connection, str]
    ) -> None:
        """`containers` has the id of each machine's, if any. A new one is set up anew."""
        self._containers = containers
        self._spec = spec
        self._selection = selection = snapshot.selection()
        self._synced = {e.path for e in selection.entries if e.kind == FILE} if selection else set()
        self._file = None
        if spec.conda_env and is_environment_file(spec.conda_env):
            path = os.path.relpath(spec.conda_env, snapshot.origin)
            is_synced = path in self._synced
            self._file = (
                selection.root / path if selection and is_synced else snapshot.environment_file
            )
        self._environment_inputs = self._inputs("", self._file)
        self._setup_inputs = self._inputs(spec.setup)

    def environment(self, conn: Connection, directory: str) -> Setup:
        spec, facts = self._spec, conn.facts
        kind, what = ("venv", spec.venv) if spec.venv else ("name", spec.conda_env or "")
        if self._file:
            kind, what = "file", self._remote_file(conn, self._file)
        words = ["__gpulaunch_environment", kind, what, facts.state, spec.micromamba_source]
        script = f"{shell.join(words)} || exit"
        inputs = self._environment_inputs + self._containers[conn]
        return Setup(conn, ENVIRONMENT, script, directory, self._exports(conn), inputs)

    def setup(self, conn: Connection, directory: str) -> Setup:
        spec = self._spec
        preamble = [*build.activation(spec, conn.facts), *self._exports(conn)]
        preamble += uv.for_setup(spec, conn.facts)
        inputs = f"{spec.conda_env} {spec.venv} {self._environment_inputs} {self._setup_inputs}"
        return Setup(conn, SETUP, spec.setup, directory, preamble, inputs + self._containers[conn])

    def uv(self, conn: Connection, directory: str) -> Setup:
        spec = self._spec
        preamble = [*build.activation(spec, conn.facts), *self._exports(conn)]
        script = uv.sync(spec, conn.facts)
        return Setup(
            conn,
            UV,
            script,
            directory,
            preamble,
            f"{directory} {self._uv_inputs}{self._containers[conn]}",
        )

    @cached_property
    def _uv_inputs(self) -> str:
        spec = self._spec
        files = [path for path in self._synced if os.path.basename(path) in _UV_FILES]
        script = spec.command.program[-1:] if "--script" in spec.command.uv else ()
        named = " ".join(f"'{word}'" for word in (*files, *script, *spec.command.uv))
        return f"{spec.conda_env} {spec.venv} {self._inputs(named)}"

    def _exports(self, conn: Connection) -> list[str]:
        return shell.exports(dict(sorted(build.setup_environment(self._spec, conn.facts).items())))

    def _remote_file(self, conn: Connection, file: Path) -> str:
        """Return the environment file's path on the machine, and send it if it is not synced."""
        # The synced copy is best, since paths in the file start at its folder.
        path = os.path.relpath(file, self._selection.root) if self._selection else None
        if path in self._synced:
            return f"{conn.facts.workdir}/{path}"
        conn.agent.write(f"{conn.facts.state}/environment.yml", file.read_bytes())
        return f"{conn.facts.state}/environment.yml"

    def _inputs(self, text: str, file: Path | None = None) -> str:
        """Digest the synced files that a script or file names, and those that they name."""
        root = self._selection.root if self._selection else Path("/")
        found = {str(self._spec.conda_env): digest(str(file))} if file else {}
        todo = [(_text(file), os.path.relpath(file.parent, root))] if file else [(text, "")]
        while todo:
            text, folder = todo.pop()
            for path in self._named(text, folder) - found.keys():
                found[path] = digest(str(root / path))
                if path.endswith(_LISTS):
                    todo.append((_text(root / path), os.path.dirname(path)))
        return hashlib.sha256(ascii(sorted(found.items())).encode()).hexdigest()

    def _named(self, text: str, folder: str) -> set[str]:
        words = {
            *re.split(r"""[\s"'`=;&|<>()\[\],]+""", text),
            *re.findall(r"""["'](.+?)["']""", text),
        }
        starts = {"", folder, *re.findall(r"\bcd\s+([^\s;&|]+)", text)}
        paths = {os.path.normpath(os.path.join(s, word)) for s in starts for word in words if word}
        projects = {os.path.normpath(f"{path}/{name}") for path in paths for name in _PROJECT_FILES}
        if re.search(r"\b(uv sync|poetry install)\b", text):
            projects.update(_PROJECT_FILES)
        return (paths | projects) & self._synced


def _text(path: Path) -> str:
    with path.open("rb") as file:
        return decode(file.read(1 << 18), "replace")
