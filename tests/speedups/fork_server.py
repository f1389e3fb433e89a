"""A process that has imported the launcher and the SDKs, and forks a copy for each command.

    python -m speedups.fork_server SOCKET PADDING

It answers a request with the new process's id, and later with its return code. It ends with its
input. `forking.py` is the other side.
"""

import atexit
import ctypes
import gc
import importlib
import json
import os
import pkgutil
import resource
import runpy
import select
import signal
import socket
import sys
import tempfile
from contextlib import suppress
from functools import cache

from speedups import forking

_LIBRARIES = (
    *("aliyunsdkcore.client", "aliyunsdkcore.request", "boto3", "cloudpickle", "paramiko"),
    *("cryptography.x509", "rich.console", "rich.table", "yaml"),
)
# These are imported only on machines, or under other names.
_NOT_FOR_COMMANDS = ("gpulaunch.agent", "gpulaunch.compat")
_AWS_SERVICES = ("ec2", "efs", "iam", "pricing", "s3", "service-quotas", "ssm", "sts")
_ARGUMENTS = slice(45, 47)  # Where they start and end, among the fields after the name in `stat`.

_libc = ctypes.CDLL(None, use_errno=True)


@cache
def share_aws_models():
    """Have botocore parse its JSON files and make its methods once a process, not once a client."""
    from botocore.client import ClientCreator
    from botocore.loaders import JSONFileLoader, Loader

    load = JSONFileLoader().load_file
    shared = cache(load)

    def load_file(_, path):
        return shared(path) if path.startswith(Loader.BUILTIN_DATA_PATH) else load(path)

    create, methods = ClientCreator._create_methods, {}

    def create_methods(creator, model):
        if model.service_name not in methods:
            methods[model.service_name] = create(creator, model)
        return dict(methods[model.service_name])

    JSONFileLoader.load_file, ClientCreator._create_methods = load_file, create_methods


def _preload():
    for name in _LIBRARIES:
        importlib.import_module(name)
    _import_tree("gpulaunch")
    share_aws_models()
    # A client loads its models, and the modules that botocore imports late. Nothing is sent.
    session = sys.modules["boto3"].Session("unused", "unused", region_name="us-east-1")
    for service in _AWS_SERVICES:
        session.client(service)
    tempfile.tempdir = None  # Each command has its own TMPDIR.


def _import_tree(name):
    # A module that is broken fails again in the command that needs it, where a test can see it.
    with suppress(Exception):
        module = importlib.import_module(name)
        for child in pkgutil.iter_modules(getattr(module, "__path__", []), f"{name}."):
            if child.name not in _NOT_FOR_COMMANDS and not child.name.endswith("__main__"):
                _import_tree(child.name)


def _serve(listener):
    """Return only in a new process, with its request and the descriptors that came with it."""
    children = {}  # By a descriptor that is ready once the process has ended.
    while True:
        for ready in select.select([0, listener, *children], [], [])[0]:
            if ready == 0:
                os._exit(0)
            if ready in children:
                _report_end(*children.pop(ready))
                os.close(ready)
                continue
            client, _ = listener.accept()
            request, descriptors, _, _ = socket.recv_fds(client, forking.MOST_REQUEST_BYTES, 16)
            if not request:  # The client was killed.
                client.close()
                continue
            pid = os.fork()
            if not pid:
                for each in (listener, *(other for _, other in children.values())):
                    each.close()
                return client, json.loads(request), descriptors
            children[os.pidfd_open(pid)] = pid, client
            for descriptor in descriptors:
                os.close(descriptor)


def _report_end(pid, client):
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with client, suppress(OSError):
        client.send(str(code).encode())


def _become(client, request, descriptors):
    """Take on all that a process inherits from the one that starts it."""
    network, folder, *files = descriptors
    if not os.path.samestat(os.fstat(network), os.stat("/proc/self/ns/net")):
        assert _libc.setns(network, 0) == 0, os.strerror(ctypes.get_errno())
    os.fchdir(folder)
    os.umask(request["umask"])
    os.environ.clear()
    os.environ.update(request["env"])
    if request["new_session"]:
        os.setsid()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    _set_command_line(request["argv"])
    with client, suppress(OSError):
        client.send(str(os.getpid()).encode())
    _keep_only(files, request["numbers"])
    for limit, values in request["limits"]:
        resource.setrlimit(limit, values)


def _keep_only(descriptors, numbers):
    """Give these descriptors those numbers, and close all others."""
    spare = max(*descriptors, *numbers) + 1
    copies = [os.dup2(descriptor, spare + n) for n, descriptor in enumerate(descriptors)]
    for copy, number in zip(copies, numbers, strict=True):
        os.dup2(copy, number)
    for name in os.listdir("/proc/self/fd"):
        if int(name) not in numbers:
            with suppress(OSError):  # The listing's own is closed already.
                os.close(int(name))


def _set_command_line(argv):
    """Show it in `ps`. The server's padding makes the room."""
    with open("/proc/self/stat", "rb") as file:
        start, end = map(int, file.read().rpartition(b")")[2].split()[_ARGUMENTS])
    line = b"\0".join(map(os.fsencode, argv))[: end - start - 1]
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        memory.seek(start)
        memory.write(line.ljust(end - start, b"\0"))


def _run(argv):
    if argv[1:3] == ["-P", "-m"]:
        sys.argv = argv[3:]
        runpy.run_module(argv[3], run_name="__main__", alter_sys=True)
    else:
        sys.argv = argv
        sys.path.insert(0, os.path.dirname(argv[0]))
        runpy.run_path(argv[0], run_name="__main__")


def main():
    del sys.path[0]  # The tests' folder.
    statuses = []

    @atexit.register  # Registered first, so it runs last.
    def skip_teardown():
        """Freeing all the preloaded modules would take longer than most commands do."""
        if statuses:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(statuses[0])

    gc.disable()
    _preload()
    gc.freeze()
    gc.enable()
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(sys.argv[1])
    listener.listen()
    print("ready", flush=True)
    client, request, descriptors = _serve(listener)
    _become(client, request, descriptors)
    forking.install(sys.argv[1])  # Commands start supervisors, which are forked too.
    try:
        _run(request["argv"])
        statuses.append(0)
    except SystemExit as end:
        # A user's script may leave its files for the teardown to close.
        if isinstance(end.code, int) and request["argv"][1:2] != ["python"]:
            statuses.append(end.code)
        raise


if __name__ == "__main__":
    main()
