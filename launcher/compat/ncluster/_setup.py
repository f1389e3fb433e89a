"""Making machines what ncluster's scripts expect: shells, the install script, /ncluster."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path

from ...cluster import commands
from ...cluster.connection import Connection, new_name
from ...cluster.setup import install
from ...parallel import alone
from ...plan import shell
from ...plan.facts import Facts
from ...spec.rental import PAID_CLOUDS
from ...spec.text import unix_lines
from .._session import session
from . import _choices, _keys, _logdirs, ncluster_globals
from ._logdirs import SHARED
from ._machine import PRISTINE, conns, record
from ._output import masked
from ._provision import JobRequest, ProvidedJob
from .util import is_set

_PASSED_ON = ("NCLUSTER_AUTHORIZED_KEYS", "WANDB_API_KEY")
# `source activate NAME`, for machines whose conda is not on PATH.
_OLD_CONDA = {"activate": b'conda activate "$@"\n', "deactivate": b"conda deactivate\n"}


def set_up_machine(wanted: JobRequest, conn: Connection, is_reused: bool) -> None:
    if not (is_skipped := is_reused and ncluster_globals.should_skip_setup()):
        if not is_set("NCLUSTER_NOKILL_TMUX"):
            conn.agent.close_sessions()
        if conn.cloud.name == "local" and _choices.dialect() == "local":
            _clear_home(Path(conn.facts.home), Path(conn.facts.state))
        _prepare(conn)
    if session.setup is not None:
        install(conn, unix_lines(session.setup))
    elif (script := _install_script(wanted)) and not is_skipped:
        _install(conn, script)
    passed = [name for name in _PASSED_ON if name in os.environ]
    lines = [window_text(conn.facts), *shell.exports({name: os.environ[name] for name in passed})]
    conn.agent.submit(new_name(), {"text": "\n".join(lines), "session": 0})


def set_up_job(wanted: JobRequest, made: ProvidedJob) -> None:
    """Do the part of the set-up that needs all of the machines."""
    skipped = made.reused if ncluster_globals.should_skip_setup() else ()
    fresh = [machine for machine in made.machines if machine.facts.index not in skipped]
    if session.setup:
        record(made.machines, "install", script=session.setup)
    elif session.setup is None and (script := _install_script(wanted)):
        record(fresh, "install", script=script)
    _explain(wanted, made.cloud)
    if made.cloud == "local" or not (real := conns(made.machines)):
        return
    is_wanted = wanted.keywords.get("ssh_auth_for_task0", True)
    from_task_0 = bool(not wanted.is_lone_task and is_wanted and _choices.dialect() == "aliyun")
    with alone():
        if fresh or from_task_0:
            _keys.install(real, from_task_0)
        if made.cloud == "hosts":
            _logdirs.look_for_shared_folder(real)


def window_text(facts: Facts) -> str:
    folder = shell.quote(_programs(facts))
    return f'case ":$PATH:" in *:{folder}:*) ;; *) PATH=$PATH:{folder} ;; esac'


def _explain(wanted: JobRequest, cloud: str) -> None:
    is_decided = wanted.settings.get("shared_fs") or _choices.refuses_shared_files(wanted.keywords)
    if cloud in PAID_CLOUDS and not is_decided:
        session.warn(
            f"{SHARED} is a plain folder on each machine: it is not shared, "
            "and it is lost when the machine is released. To share it, pass --shared-fs."
        )


def _install_script(wanted: JobRequest) -> str:
    """The local backend's is typed into the task's shell instead."""
    return "" if _choices.dialect() == "local" else unix_lines(wanted.install_script).strip()


def _clear_home(home: Path, state: Path) -> None:
    """The local backend gave each launch an empty folder. What was there is kept beside it."""
    earlier = home.with_name(f"earlier-{new_name()}")
    for path in set(home.iterdir()) - {state}:
        earlier.mkdir(exist_ok=True)
        path.rename(earlier / path.name)


def _prepare(conn: Connection) -> None:
    conn.agent.make_folders([_programs(conn.facts)])
    for name, text in _OLD_CONDA.items():
        conn.agent.write(f"{_programs(conn.facts)}/{name}", text)
    if conn.cloud.capabilities.provisions:
        making = commands.shell_text([f"mkdir -p {SHARED} && chmod 1777 {SHARED}"], sudo=True)
        status, output = commands.run_script(conn, f"test -w {SHARED} || {making}", PRISTINE)
        status.check(f"making {SHARED} on {conn.machine.label}", output)


def _install(conn: Connection, script: str) -> None:
    """Once a machine, even if its text changes. Deleting the marker has it run again."""
    is_aliyun = _choices.dialect() == "aliyun"
    facts, data = conn.facts, f"{script}\n".encode(errors="surrogateescape")
    marker = conn.path("is_initialized" if is_aliyun else "_ncluster_install_script")
    note, digest = f"{facts.state}/install-script.done", hashlib.sha256(data).hexdigest().encode()
    # On the user's own hosts, home also serves other jobs and holds their own files.
    is_shared = conn.cloud.name == "hosts"
    has_marker, has_note = conn.agent.file_kinds([marker, note])
    if has_marker and (has_note or not is_shared) and not is_set("NCLUSTER_FORCE_SETUP"):
        with suppress(FileNotFoundError):
            if conn.agent.read(note) != digest:
                session.warn(
                    "the install script has changed, and is skipped all the same; "
                    "to run it, set NCLUSTER_FORCE_SETUP=1"
                )
        return
    path = f"{facts.folder if is_shared else facts.home}/install.sh"
    conn.agent.remove([note] if is_shared else [note, marker])
    conn.agent.write(path, data, mode=0o700)
    # Alibaba's fork went on after a line that failed, and its scripts have such lines.
    lines = [window_text(facts), *([] if is_aliyun else ["set -e"]), f"source {shell.quote(path)}"]
    session.note(f"Running the install script on {conn.machine.job}.")
    status, output = commands.run_script(conn, "\n".join(lines), PRISTINE)
    if not is_set("NCLUSTER_NOKILL_TMUX"):
        conn.agent.close_sessions()  # The shells then read what it did to .bashrc.
    if is_aliyun and status.code:
        session.warn(f"the install script ended with status {status.code} on {conn.machine.label}")
    else:
        status.check(f"the install script on {conn.machine.label}", masked(output))
    conn.agent.write(note, digest)
    conn.agent.write(marker, b"ok\n")


def _programs(facts: Facts) -> str:
    return f"{facts.state}/ncluster"
