"""Has `subprocess` fork the launcher's processes from `fork_server.py`, which spares their imports.

They stay real processes that run the real entry point, with their own id, signals, files, folder,
environment, limits and network. Whatever a fork could not do faithfully gets a true start: another
Python or search path, another locale, a terminal, or an unusual option. So do the commands that a
shell or pexpect starts, and all of them under `pytest --true-starts`.
"""

import inspect
import json
import os
import re
import resource
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

MOST_REQUEST_BYTES = 1 << 16

_COMMAND = str(Path(sys.executable).with_name("gpulaunch"))
_READ_AT_START = re.compile(r"PYTHON\w*|LANG|LC_(ALL|CTYPE)|LD_\w+|TZ|OPENSSL_\w+")
_LIMITS = [value for name, value in vars(resource).items() if name.startswith("RLIMIT_")]
_FIRST_ENVIRONMENT = dict(os.environ)
_TruePopen = subprocess.Popen
_START = inspect.signature(_TruePopen._execute_child)
_PIPE_ENDS = ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")


def heed_signals():
    """A test run in the background, or under nohup, ignores these, and so would its children."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


def install(address, start_server=lambda: None):
    """From now on, `subprocess` in this process forks from the server at `address`."""
    _Popen.address = address
    _Popen.start_server = staticmethod(start_server)
    subprocess.Popen = _Popen


@contextmanager
def installed():
    """As `install`, with a server of this process's own, which starts when it is first needed."""
    with ExitStack() as stack:
        # Not the test's folder, whose path is too long for a socket.
        address = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "socket")
        starting = threading.Lock()

        @cache
        def start():
            server = _TruePopen(
                [sys.executable, "-m", "speedups.fork_server", address, " " * 4096],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                cwd=Path(__file__).parents[1],
                env=_FIRST_ENVIRONMENT,
                text=True,
            )
            stack.enter_context(server)
            said = ""
            while (line := server.stdout.readline()) != "ready\n":
                assert line, f"the fork server did not start:\n{said}"
                said += line

        def start_once():
            with starting:
                start()

        install(address, start_once)
        try:
            yield
        finally:
            subprocess.Popen = _TruePopen


class _Popen(_TruePopen):
    """The pipes are Popen's own. Only making the process, and waiting for it, differ."""

    _server = None  # The connection that brings the return code, if the process was forked.

    def _execute_child(self, *arguments):
        options = _START.bind(self, *arguments).arguments
        argv, env = options["args"], options["env"]
        if env is None:
            env = os.environ
        if _is_launcher(argv) and _is_plain(options):
            pipes = (options["p2cread"], options["c2pwrite"], options["errwrite"])
            files = {number: number if end == -1 else end for number, end in enumerate(pipes)}
            files |= {number: number for number in options["pass_fds"]}
            request = _request(argv, env, options["start_new_session"], list(files))
            if len(request) <= MOST_REQUEST_BYTES and _can_fork(env, files.values()):
                self._fork(request, options["cwd"], files.values())
                self._close_pipe_fds(*(options[name] for name in _PIPE_ENDS))
                return
        super()._execute_child(*arguments)

    def _fork(self, request, cwd, files):
        self.start_server()
        self._waiting = threading.Lock()
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.connect(self.address)
        network = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        folder = os.open(cwd or ".", os.O_PATH)
        try:
            socket.send_fds(self._server, [request], [network, folder, *files])
        finally:
            os.close(network)
            os.close(folder)
        self.pid = int(self._server.recv(32))

    def poll(self):
        if self._server is None:
            return super().poll()
        return self._await_end(0)

    def wait(self, timeout=None):
        if self._server is None:
            return super().wait(timeout)
        if self._await_end(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _wait(self, timeout):
        return super()._wait(timeout) if self._server is None else self.wait(timeout)

    def _await_end(self, seconds):
        if self.returncode is None:
            ending = select.poll()
            ending.register(self._server, select.POLLIN)
            if ending.poll(None if seconds is None else 1000 * max(seconds, 0)):
                with self._waiting:
                    if self.returncode is None:
                        self.returncode = int(self._server.recv(32))
        return self.returncode

    def __del__(self):
        if self._server is None:
            super().__del__()
        else:
            self._server.close()


def _is_launcher(args):
    if not isinstance(args, list) or not all(isinstance(word, str) for word in args):
        return False
    is_module = args[:3] == [sys.executable, "-P", "-m"] and args[3].startswith("gpulaunch.")
    return is_module or args[:1] == [_COMMAND]


def _is_plain(options):
    unset = ("executable", "gid", "gids", "uid")
    return (
        all(options[name] is None for name in unset)
        and options["umask"] == options["process_group"] == -1
        and options["preexec_fn"] in (None, heed_signals)
        and options["close_fds"]
        and not options["shell"]
    )


def _can_fork(env, files):
    is_alike = _start_up_settings(env) == _start_up_settings(_FIRST_ENVIRONMENT)
    return is_alike and not any(map(os.isatty, files))


def _start_up_settings(env):
    return {name: value for name, value in env.items() if _READ_AT_START.fullmatch(name)}


def _request(argv, env, new_session, numbers):
    umask = re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text())[1]
    request = {
        "argv": argv,
        "env": {name: os.fspath(value) for name, value in env.items()},
        "new_session": new_session,
        "numbers": numbers,
        "umask": int(umask, 8),
        "limits": [(limit, resource.getrlimit(limit)) for limit in _LIMITS],
    }
    return json.dumps(request).encode()
