"""Set-up scripts: they stop at the first error, and are skipped until they change."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress

from ..plan import shell
from . import commands
from .connection import Connection


class Setup:
    """One script on one machine. Each `kind` of script is remembered separately."""

    def __init__(
        self,
        conn: Connection,
        kind: str,
        script: str,
        directory: str,
        preamble: Sequence[str] = (),
        inputs: str = "",
    ) -> None:
        """The script is done while it, the shell text before it and `inputs` stay the same."""
        self._conn = conn
        self._script = script
        self._directory = directory
        self._preamble = preamble
        self._file = f"{conn.facts.state}/{kind}.sh"
        self._marker = f"{conn.facts.state}/{kind}.done"
        self._digest = hashlib.sha256(json.dumps([script, preamble, inputs]).encode()).digest()

    def is_done(self) -> bool:
        with suppress(FileNotFoundError):
            return self._conn.agent.read(self._marker) == self._digest
        return False

    def stage(self) -> str:
        """Put the script on the machine. Returns the shell text that runs it."""
        self.forget()
        self._conn.agent.write(
            self._file, self._script.encode(errors="surrogateescape"), mode=0o600
        )
        file = shell.quote(self._file)
        on_error = f"{{ __gpulaunch_status=$?; set +x; }} 2>/dev/null; __gpulaunch_stopped {file}"
        return "\n".join(
            [
                f"cd {shell.quote(self._directory)} || exit",
                *self._preamble,
                f"trap {shell.quote(on_error)} ERR",
                "set -eE -o pipefail",
                f"source {file}",
            ]
        )

    def forget(self) -> None:
        self._conn.agent.remove([self._marker])

    def mark_done(self) -> None:
        self._conn.agent.write(self._marker, self._digest)


def install(conn: Connection, script: str) -> None:
    """Run a job's install script in its home folder, unless it has been run."""
    setup = Setup(conn, "install", script, conn.facts.home)
    if script.strip() and not setup.is_done():
        status, output = commands.run_script(conn, setup.stage())
        conn.agent.close_sessions()  # The task's shells then read what it did to .bashrc.
        status.check("the install script", output)
        setup.mark_done()
