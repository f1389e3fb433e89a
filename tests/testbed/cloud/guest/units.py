"""A stand-in for systemd's services."""

import contextlib
import os
import pwd
import re
import shlex
import signal
import subprocess
import threading
import time
from pathlib import Path

FOLDER = Path("/etc/systemd/system")
WANTED = FOLDER / "multi-user.target.wants"

_KNOWN = {"ExecStart", "Environment", "EnvironmentFile", "Restart", "RestartSec", "Type", "User"}
_KNOWN |= {"WorkingDirectory", "WantedBy"}
_WITHOUT_EFFECT = {"Description", "Documentation", "After", "Before", "Wants", "Nice"}
_WITHOUT_EFFECT |= {"StartLimitIntervalSec", "OOMScoreAdjust", "SyslogIdentifier"}


class Failure(Exception):
    """What systemctl prints before it exits with 1."""


def complain(message):
    with open("/var/log/complaints", "a") as file:
        print(" ".join(message.split()), file=file)


class Units:
    def __init__(self, environment):
        self.environment = environment
        self.halting = False
        self._running = {}
        self._starting = threading.Lock()
        self._sshd = None

    def start_sshd(self):
        log = Path("/var/log/sshd.log")
        log.write_text("")
        self._sshd = subprocess.Popen(
            ["/usr/sbin/sshd", "-D", "-E", log], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
        while "listening on" not in log.read_text():
            if self._sshd.poll() is not None:
                return complain(f"sshd did not start: {log.read_text()}")
            time.sleep(0.005)

    def start_enabled(self):
        for link in sorted(WANTED.glob("*.service")):
            threading.Thread(target=self.start, args=[link.name], daemon=True).start()

    def is_active(self, name):
        if _is_sshd(name):
            return bool(self._sshd) and self._sshd.poll() is None
        return name in self._running and self._running[name].is_alive()

    def start(self, name):
        with self._starting:
            if _is_sshd(name) or self.is_active(name):
                return
            service = self._running[name] = _Service(self, name, _read(name))
            service.start()
        service.begun.wait()
        if service.setting("Type") == "oneshot":
            service.join()

    def stop(self, name):
        if _is_sshd(name):
            raise NotImplementedError("stopping sshd")
        if service := self._running.pop(name, None):
            service.end()

    def restart(self, name):
        if _is_sshd(name):
            return self.reload(name)
        self.stop(name)
        self.start(name)

    def reload(self, name):
        if not _is_sshd(name):
            _read(name)
            raise Failure(f"Job type reload is not applicable for unit {name}.")
        if not self.is_active(name):
            raise Failure(f"{name} is not active, cannot reload.")
        if subprocess.run(["/usr/sbin/sshd", "-t"]).returncode:
            raise Failure(f"Job for {name} failed.")
        self._sshd.send_signal(signal.SIGHUP)

    def enable(self, name):
        # Without an [Install] section systemctl only warns, and the unit never starts at boot.
        if _is_sshd(name) or "WantedBy" not in _read(name):
            return
        WANTED.mkdir(exist_ok=True)
        with contextlib.suppress(FileExistsError):
            (WANTED / name).symlink_to(FOLDER / name)

    def disable(self, name):
        (WANTED / name).unlink(missing_ok=True)


class _Service(threading.Thread):
    def __init__(self, units, name, settings):
        super().__init__(name=name, daemon=True)
        self.begun = threading.Event()
        self._units, self._settings = units, settings
        self._ended = threading.Event()
        self._process = None

    def setting(self, key, usual=None):
        return self._settings.get(key, [usual])[-1]

    def end(self):
        self._ended.set()
        self._signal(signal.SIGTERM)
        self.join(5)
        self._signal(signal.SIGKILL)

    def run(self):
        policy = self.setting("Restart", "no")
        while True:
            try:
                self._process = self._spawn()
            except (OSError, KeyError, ValueError) as error:
                return complain(f"{self.name} cannot start: {error!r}")
            finally:
                self.begun.set()
            failed = self._process.wait() not in (0, -signal.SIGTERM)
            self._signal(signal.SIGKILL)  # What it left behind.
            if not (policy == "always" or (policy == "on-failure" and failed)):
                return
            pause = float(self.setting("RestartSec", "0.1").removesuffix("s"))
            if self._ended.wait(pause) or self._units.halting:
                return

    def _signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            if self._process:
                os.killpg(self._process.pid, number)

    def _spawn(self):
        environment = dict(self._units.environment)
        account = pwd.getpwnam(self.setting("User", "root"))
        if self.setting("User"):
            environment |= {"HOME": account.pw_dir, "USER": account.pw_name}
        for line in self._settings.get("Environment", []):
            environment |= dict(word.split("=", 1) for word in shlex.split(line))
        for path in self._settings.get("EnvironmentFile", []):
            if not path.startswith("-") or os.path.exists(path[1:]):
                words = shlex.split(Path(path.removeprefix("-")).read_text(), comments=True)
                environment |= dict(word.split("=", 1) for word in words)
        words = shlex.split(self._settings["ExecStart"][-1])
        with open(f"/var/log/{self.name}.log", "ab") as log:
            return subprocess.Popen(
                [part for word in words for part in _expand(word, environment)],
                env=environment,
                cwd=self.setting("WorkingDirectory", "/"),
                user=account.pw_uid,
                group=account.pw_gid,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


def _expand(word, environment):
    if re.fullmatch(r"\$\w+", word):
        return environment.get(word[1:], "").split()
    if "%" in word.replace("%%", ""):
        raise ValueError(f"specifiers, as in {word}, are not simulated")
    word = re.sub(r"\$\$|\$\{(\w+)\}", lambda m: environment.get(m[1], "") if m[1] else "$", word)
    return [word.replace("%%", "%")]


def _is_sshd(name):
    return name in ("ssh.service", "sshd.service")


def _read(name):
    if not (FOLDER / name).exists():
        raise Failure(f"Unit {name} not found.")
    settings = {}
    for line in (FOLDER / name).read_text().replace("\\\n", " ").splitlines():
        if line.strip() and line.strip()[0] not in "#;[":
            key, _, value = line.partition("=")
            settings.setdefault(key.strip(), []).append(value.strip())
    for key in settings.keys() - _KNOWN - _WITHOUT_EFFECT:
        complain(f"{key} in {name} is not simulated")
    return settings
