"""The state of a machine's GPUs, disks, kernel and network. Every answer comes in bounded time."""

from __future__ import annotations

import glob
import os
import re
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ...common.protocol.host import Address, Health, Postmortem, SmiOutput
from ..paths import AgentPaths
from . import stacks

_GPU_FIELDS = "index,uuid,name,driver_version,ecc.errors.uncorrected.volatile.total"
_FAULT = re.compile(r"NVRM: Xid|fallen off the bus|[Oo]ut of memory: Kill")
_KERNEL_SECONDS = 3
_LISTEN_SECONDS = 60

_listeners: dict[str, tuple[int, float]] = {}  # By address: the port, and until when it is open.
_listeners_lock = threading.Lock()


def health(agent_dir: AgentPaths, has_gpus: bool, seconds: float, may_sudo: bool) -> Health:
    devices = glob.glob("/sys/class/infiniband/*")
    efa = [path for path in devices if os.path.realpath(f"{path}/device/driver").endswith("/efa")]
    report: Health = {
        "disk": _disk_space(agent_dir.root),
        "shm": _disk_space("/dev/shm"),
        "rdma": len(devices),
        "efa": len(efa),
        "efa_down": sorted(os.path.basename(path) for path in efa if _is_down(path)),
    }
    if not has_gpus:
        return report
    with ThreadPoolExecutor() as pool:
        gpus = pool.submit(_smi, f"--query-gpu={_GPU_FIELDS}", seconds)
        users = pool.submit(_smi, "--query-compute-apps=gpu_uuid,pid,used_memory,name", seconds)
        kernel = pool.submit(_kernel_log, None, may_sudo)
    report["gpus"] = gpus.result()
    report["users"] = users.result()
    report["kernel"], report["buses"] = kernel.result()
    return report


def postmortem(
    agent_dir: AgentPaths, folder: str, secrets: str, age: float, may_sudo: bool
) -> Postmortem:
    free = _disk_space(agent_dir.root)[0]
    kernel, buses = _kernel_log(age, may_sudo)
    last = stacks.last_stacks(folder, secrets)
    return {"free": free, "kernel": kernel, "buses": buses, "stacks": last}


def gpu_use(agent_dir: AgentPaths, seconds: float) -> SmiOutput:
    return _smi("--query-gpu=index,uuid,utilization.gpu,memory.used,memory.total", seconds)


def listen_for_probes(agent_dir: AgentPaths, address: str) -> int:
    with _listeners_lock:  # Checks that follow each other share a listener.
        if address in _listeners:
            port = _listeners[address][0]
        else:
            listener = socket.create_server((address, 0), backlog=1024)
            port = listener.getsockname()[1]
            threading.Thread(target=_accept_probes, args=[listener, address], daemon=True).start()
        _listeners[address] = (port, time.monotonic() + _LISTEN_SECONDS)
    return port


def _accept_probes(listener: socket.socket, address: str) -> None:
    with listener:
        while True:
            with _listeners_lock:
                left = _listeners[address][1] - time.monotonic()
                if left <= 0:
                    del _listeners[address]
                    return
            listener.settimeout(left)
            try:
                listener.accept()[0].close()
            except OSError:
                time.sleep(0.1)


def probe_ports(agent_dir: AgentPaths, addresses: list[Address], seconds: float) -> list[str]:

    def probe(address: Address) -> str:
        try:
            socket.create_connection((address[0], address[1]), seconds).close()
        except OSError as error:
            return error.strerror or "no answer"
        return ""

    with ThreadPoolExecutor(max(1, len(addresses))) as pool:
        return list(pool.map(probe, addresses))


def _disk_space(path: str) -> list[int]:
    """Return the free and the total bytes, or nothing where there is no such folder."""
    with suppress(OSError):
        disk = os.statvfs(path)
        has_inodes = disk.f_favail or not disk.f_files
        return [disk.f_bavail * disk.f_frsize if has_inodes else 0, disk.f_blocks * disk.f_frsize]
    return []


def _is_down(device: str) -> bool:
    with suppress(OSError), open(f"{device}/ports/1/state") as file:
        return "ACTIVE" not in file.read()
    return False


def _smi(query: str, seconds: float) -> SmiOutput:
    code, text = bounded_output(["nvidia-smi", query, "--format=csv,noheader,nounits"], seconds)
    return {"code": code, "text": text[:65536]}


def _kernel_log(age: float | None, may_sudo: bool) -> tuple[list[str], str]:
    """Return the lines on faults, and the GPUs' bus addresses, by which an Xid names its GPU."""
    code, text = bounded_output(["dmesg"], _KERNEL_SECONDS)
    # On the user's own hosts a refused sudo may be reported to their administrator.
    if code and may_sudo:
        code, text = bounded_output(["sudo", "-n", "dmesg"], _KERNEL_SECONDS)
    since = 0 if age is None else time.monotonic() - age  # The kernel stamps by the same clock.
    stamped = re.findall(r"^\[ *(\d+\.\d+)\] *(.*)", text, re.MULTILINE)
    lines = [line for at, line in stamped if float(at) >= since and _FAULT.search(line)][-50:]
    if not any("Xid" in line for line in lines):
        return lines, ""
    return lines, _smi("--query-gpu=index,uuid,pci.bus_id", _KERNEL_SECONDS)["text"]


def bounded_output(argv: list[str], seconds: float) -> tuple[int | None, str]:
    """Return a program's status, or None if it did not end in time, and its output."""
    try:
        program = subprocess.Popen(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
    except OSError as error:
        return 127, f"{argv[0]}: {error.strerror}"
    try:
        text = program.communicate(timeout=seconds)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        with suppress(OSError):
            program.kill()  # Not waited for: stuck in the driver, it may never end.
        return None, ""
    return program.returncode, text
