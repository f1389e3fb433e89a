"""What runs inside the container, with the image's Python: the other side of `enter.py`."""

from __future__ import annotations

import json
import os
import select
import signal
import stat
import subprocess
import sys
from contextlib import suppress
from shlex import quote
from typing import TypedDict

from ...common.containers import is_mounted, is_within
from ...common.state_files import load_json
from ..exec import processes, shell
from ..exec.runner import GRACE_SECONDS
from ..paths import AgentPaths

_NETWORK_FILE_SYSTEMS = ("nfs", "lustre", "cifs", "smb", "ceph", "fuse", "gpfs", "beegfs", "weka")


class Request(TypedDict):
    """A script to run in the container."""

    text: str
    env: dict[str, str]  # On top of the image's own.
    directory: str
    sweep: bool


def adapt(argument: str) -> None:
    """As root, make a new container fit for the login user. Prints what the agent needs to know."""
    facts = json.loads(argument)
    uid, gid, name, home = (facts[key] for key in ("uid", "gid", "name", "home"))
    env = {"HOME": home, "USER": name, "LOGNAME": name}
    if "TORCHINDUCTOR_CACHE_DIR" not in os.environ:  # Where the agent can read it.
        env["TORCHINDUCTOR_CACHE_DIR"] = facts["compile_cache"]
    if "PYTHONUSERBASE" not in os.environ:  # The image's packages, and never the machine's.
        own = os.path.expanduser("~/.local")
        is_images = os.path.isdir(own) and not is_mounted(own, facts["mounts"])
        env["PYTHONUSERBASE"] = own if is_images else "/tmp/gpulaunch-python"
    with suppress(OSError):  # The user may have asked for a container that is read-only.
        _add_user(uid, gid, name, home)
        _make_home(uid, gid, home, [mount["target"] for mount in facts["mounts"]])
    namespaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "pid")]
    print("\n" + json.dumps({"python": sys.executable, "env": env, "namespaces": namespaces}))


def run(root: str) -> None:
    """Run the request on the first line of the input. If the input ends, so does the script."""
    agent_dir, owner = AgentPaths(root), os.stat(root)
    request: Request = json.loads(sys.stdin.buffer.readline())
    is_borrowing = os.getuid() != owner.st_uid
    if is_borrowing:
        request["env"]["SUDO_UID"] = str(owner.st_uid)  # Then git trusts the user's folders.
        if not os.path.exists(agent_dir.container("root")):
            open(agent_dir.container("root"), "w").close()
    status = _run(request)
    if is_borrowing:
        _hand_back(agent_dir)
    sys.exit(status)


def log_in(path: str) -> None:
    """Become an interactive shell."""
    request: Request = load_json(path)
    os.remove(path)
    start_up = f"""\
{shell.plain_state(is_interactive=True)}
[ ! -f ~/.bashrc ] || source ~/.bashrc
cd {quote(request["directory"])}
{request["text"]}"""
    read, write = os.pipe()
    os.write(write, os.fsencode(start_up))
    os.close(write)
    os.set_inheritable(read, True)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which would be inherited.
    os.execvpe(
        "bash", ["bash", "--rcfile", f"/dev/fd/{read}", "-i"], {**os.environ, **request["env"]}
    )


def end_root(root: str) -> None:
    """Before the container goes, do what a script that was cut off as root has left undone."""
    agent_dir, own = AgentPaths(root), os.readlink("/proc/self/ns/mnt")

    def is_roots(pid: int) -> bool:
        with suppress(OSError):
            return os.readlink(f"/proc/{pid}/ns/mnt") == own and not os.stat(f"/proc/{pid}").st_uid
        return False

    processes.end(lambda: set(filter(is_roots, processes.marked(agent_dir.mark()))), grace=0)
    _hand_back(agent_dir)


def _run(request: Request) -> int:
    processes.adopt_orphans()
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    bash = subprocess.Popen(
        ["bash", "--noprofile", "--norc", "-s"],
        stdin=subprocess.PIPE,
        env={**os.environ, **request["env"]},
        start_new_session=True,
    )
    start = f"{shell.plain_state()}\ncd {quote(request['directory'])}\n"
    shell.tell(bash, f"{start}builtin eval -- {quote(request['text'])} </dev/null 2>&1\n")
    assert bash.stdin
    with suppress(BrokenPipeError):
        bash.stdin.close()
    while (status := processes.reap().get(bash.pid)) is None:
        if woken not in select.select([woken, sys.stdin], [], [])[0]:
            break
        os.read(woken, 4096)
    if status is None or request["sweep"]:
        processes.end(lambda: processes.descendants([os.getpid()]), GRACE_SECONDS)
    return 128 + signal.SIGTERM if status is None else status


def _add_user(uid: int, gid: int, name: str, home: str) -> None:
    """Many programs look their user up, and fail if there is none."""
    if not uid:
        return
    with suppress(OSError):  # Images keep whole environments there.
        if not os.path.ismount("/root"):
            os.chmod("/root", os.stat("/root").st_mode | 0o055)
    entries = {
        "/etc/passwd": f"{name}:x:{uid}:{gid}::{home}:/bin/bash\n",
        "/etc/group": f"{name}:x:{gid}:\n",
    }
    for path, entry in entries.items():
        with open(path, "a+", errors="surrogateescape") as file:
            file.seek(0)
            others = file.read()
            file.truncate(0)
            file.write(entry + others)  # First, since the image may have a user with that id.


def _make_home(uid: int, gid: int, home: str, targets: list[str]) -> None:
    """Give the user the container's own home, and the folders that the engine made in it."""
    parents = {home}
    for path in targets:
        while is_within(path := os.path.dirname(path), home) and path != "/":
            parents.add(path)
    for path in sorted(parents):
        if not any(is_within(path, target) for target in targets):
            os.makedirs(path, exist_ok=True)
            os.chown(path, uid, gid)


def _hand_back(agent_dir: AgentPaths) -> None:
    """Give the login user what root has made in that user's folders."""
    try:
        since = os.stat(agent_dir.container("root")).st_mtime
    except FileNotFoundError:
        return
    user, container = os.stat(agent_dir.root), load_json(agent_dir.container("state"))
    linked = (os.path.realpath(f"{agent_dir.root}/{name}") for name in ("scratch", "data"))
    own = [container["config"]["workdir"], agent_dir.root, *linked]
    with open("/proc/self/mounts", errors="replace") as table:
        rows = [line.split() for line in table]
    shared = [row[1] for row in rows if row[2].startswith(_NETWORK_FILE_SYSTEMS)]
    writable = [mount["target"] for mount in container["mounts"] if not mount["is_read_only"]]
    todo, seen = [container["env"]["HOME"], *writable], set()
    while todo:
        if (folder := todo.pop()) in seen:
            continue
        seen.add(folder)
        with suppress(OSError):
            found, is_jobs = os.stat(folder), any(is_within(folder, path) for path in own)
            # Only a folder that has changed has new files. That spares a dataset's millions.
            is_users = found.st_uid == user.st_uid or found.st_mode & stat.S_IWOTH
            has_new = is_users and found.st_ctime >= since
            # A shared file system may be vast, so there only what has changed is followed.
            if has_new or is_jobs or not any(is_within(folder, point) for point in shared):
                entries = list(os.scandir(folder))
                todo += [entry.path for entry in entries if entry.is_dir(follow_symlinks=False)]
                for entry in entries if has_new else ():
                    _give(entry.path, user, since, is_jobs)
    with suppress(FileNotFoundError):
        os.remove(agent_dir.container("root"))


def _give(path: str, user: os.stat_result, since: float, is_jobs: bool) -> None:
    with suppress(FileNotFoundError):
        file = os.lstat(path)
        # As root, tar gives files to whoever packed them. Elsewhere, such a file may be theirs.
        is_roots = file.st_uid != user.st_uid if is_jobs else file.st_uid == 0
        if is_roots and file.st_ctime >= since:
            os.lchown(path, user.st_uid, user.st_gid)
