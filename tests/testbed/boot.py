"""Process 1 of a test host: sets up its mounts and network, runs sshd, and ends with its input."""

import ctypes
import json
import os
import signal
import socket
import stat
import subprocess
import sys
from pathlib import Path

BIND, RECURSIVE = 4096, 16384
libc = ctypes.CDLL(None, use_errno=True)


def mount(source, target, kind=None, flags=0, options=None):
    words = [word and os.fsencode(word) for word in (source, target, kind, options)]
    if libc.mount(*words[:3], flags, words[3]):
        raise OSError(ctypes.get_errno(), f"cannot mount {source}", str(target))


def set_up_files(config):
    """Hide the computer's private folders and programs, then bring back what the host may see."""
    folder = Path(config["folder"])
    shown = {path: path for path in config["keep"]} | {config["home"]: folder / "home"}
    shown["/run/host"] = folder / "etc"
    handles = {target: os.open(source, os.O_PATH) for target, source in shown.items()}
    closed = [
        str(parent)
        for path in config["keep"]
        for parent in Path(path).parents
        if not parent.stat().st_mode & stat.S_IXOTH
    ]
    for path in sorted({*closed, *config["hide"], "/root", "/home", "/run", "/opt", "/usr/local"}):
        if os.path.isdir(path):
            mount("none", path, "tmpfs", options="mode=755")
        elif os.path.exists(path):
            mount("/dev/null", path, flags=BIND)
    for path in ("/tmp", "/var/tmp", "/dev/shm"):
        mount("none", path, "tmpfs", options="mode=1777")
    for target, handle in sorted(handles.items()):
        os.makedirs(target, exist_ok=True)
        mount(f"/proc/self/fd/{handle}", target, flags=BIND | RECURSIVE)
    for name in ("passwd", "group", "hosts", "nsswitch.conf"):
        mount(f"/run/host/{name}", f"/etc/{name}", flags=BIND)
    mount("none", "/sys", "sysfs")
    mount("none", "/dev/pts", "devpts", options="newinstance,ptmxmode=666,mode=620,gid=5")
    mount("/dev/pts/ptmx", "/dev/ptmx", flags=BIND)
    os.mkdir("/run/sshd")


def set_up_network(config):
    # Every host has the same address on docker0, as real ones with Docker do.
    commands = f"""
        link set lo up
        address add {config["address"]}/24 dev {config["interface"]}
        address add {config["address6"]}/64 dev {config["interface"]} nodad
        link set {config["interface"]} up
        link add docker0 type veth peer name veth0
        address add 172.17.0.1/16 dev docker0
        link set docker0 up
        link set veth0 up
    """
    subprocess.run(["ip", "-batch", "-"], input=commands, text=True, check=True)
    socket.sethostname(config["name"])


def main():
    os.umask(0o022)
    print(flush=True)  # The namespaces exist.
    config = json.loads(sys.stdin.readline())
    set_up_network(config)
    set_up_files(config)
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # Orphans are reaped.
    subprocess.Popen(
        ["/usr/sbin/sshd", "-D", "-E", "/run/host/sshd.log", "-f", "/run/host/sshd_config"],
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_DFL),
    )
    sys.stdin.read()


main()
