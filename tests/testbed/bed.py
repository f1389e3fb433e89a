"""The laptop's network namespace, and the hosts on it.

While a Bed is open, the thread that opened it is the laptop, as is all that it starts.
"""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from support import find

LAPTOP = "10.77.0.254"
USER, UID = "ubuntu", 1000

_NEW_NETWORK = 0x40000000
_PATH = "/usr/sbin:/usr/bin:/sbin:/bin"
_PROJECT = Path(__file__).parents[2]
_libc = ctypes.CDLL(None, use_errno=True)


@cache
def why_not():
    """Why there can be no test hosts here, or None."""
    if sys.platform != "linux" or os.geteuid():
        return "test hosts need Linux and root"
    for program in ("sshd", "ssh", "ip", "tc", "unshare", "nsenter", "python3"):
        if not shutil.which(program, path=_PATH):
            return f"test hosts need {program}"
    trial = _run("unshare", "-nmuipf", "--mount-proc", "ip", "link", "set", "lo", "up", check=False)
    return f"namespaces do not work here: {trial.stderr}" if trial.returncode else None


class Bed:
    def __init__(self, folder):
        self.folder = Path(folder)
        self.hosts = []
        self.cloud_hosts = []
        self.shown = []  # Folders of this computer that later hosts see.
        self.key = self.folder / "id_ed25519"
        self.ssh_config = self.folder / "ssh_config"
        self.known_hosts = self.folder / "known_hosts"  # The user's own.
        self.bin = self.folder / "bin"

    def __enter__(self):
        self.bin.mkdir(parents=True)
        self.public_key = new_key(self.key)
        self.known_hosts.touch()
        self.configure_ssh()
        # ssh finds ~/.ssh through the user database, not $HOME, so it is told where to look.
        (self.bin / "ssh").write_text(f'#!/bin/sh\nexec /usr/bin/ssh -F "{self.ssh_config}" "$@"\n')
        (self.bin / "ssh").chmod(0o755)
        self._outside = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        if _libc.unshare(_NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "cannot make a network namespace")
        _ip(
            "link set lo up",
            "link add br0 address 02:00:00:00:00:fe type bridge",
            f"address add {LAPTOP}/24 dev br0",
            "address add fd77::fe/64 dev br0 nodad",
            "link set br0 up",
        )
        return self

    def __exit__(self, *_):
        for host in self.hosts + self.cloud_hosts:
            host.kill()
        if _libc.setns(self._outside, _NEW_NETWORK):
            raise OSError(ctypes.get_errno(), "cannot leave the network namespace")
        os.close(self._outside)

    def configure_ssh(self, first=""):
        """Write the user's ssh config, in which h1, h2, ... are known only as aliases."""
        aliases = "".join(f"Host h{n}\n  HostName 10.77.0.{n}\n" for n in range(1, 251))
        self.ssh_config.write_text(
            f"{first}\n{aliases}Host *\n  User {USER}\n  IdentityFile {self.key}\n"
            f"  UserKnownHostsFile {self.known_hosts}\n  GlobalKnownHostsFile /dev/null\n"
        )

    def boot(self, count, **options):
        new = [Host(self, len(self.hosts) + 1 + n, **options) for n in range(count)]
        self.hosts += new
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(Host.start, new))
        return new

    def hosts_file(self, hosts=None):
        path = self.folder / "hosts.txt"
        path.write_text("".join(f"{host.name}\n" for host in hosts or self.hosts))
        return path

    def limit_uplink(self, rate):
        """Limit what the laptop sends, as in "100mbit"; None lifts the limit."""
        queue = ["tbf", "rate", rate, "burst", "256kb", "latency", "50ms"] if rate else ["noqueue"]
        _run("tc", "qdisc", "replace", "dev", "br0", "root", *queue)

    @contextmanager
    def laptop_cut_off(self, *open_ports):
        """Hosts reach only each other, and these ports of the laptop, such as a webhook's."""
        ports = ", ".join(map(str, [0, *open_ports]))
        rules = f"""
            table inet cut_off {{
                chain outward {{
                    type filter hook output priority 0
                    tcp sport {{ {ports} }} accept
                    oifname br0 drop
                }}
                chain inward {{
                    type filter hook input priority 0
                    tcp dport {{ {ports} }} accept
                    iifname br0 drop
                }}
            }}
        """
        _run("nft", "-f", "-", input=rules)
        try:
            yield
        finally:
            _run("nft", "delete", "table", "inet", "cut_off")

    def bytes_sent(self):
        """By the laptop, headers included."""
        return json.loads(_run("ip", "-j", "-s", "link", "show", "br0").stdout)[0]["stats64"]["tx"][
            "bytes"
        ]


class Host:
    """Its name leads to loopback, it has no DNS, and its interface is not called eth0."""

    uid = UID

    def __init__(self, bed, number, shell="/bin/bash", home="/home/ubuntu", port=22, hide=()):
        self.name = f"h{number}"
        self.address = f"10.77.0.{number}"
        self.address6 = f"fd77::{number:x}"
        self.interface = f"ens{number % 3}"
        self.folder = bed.folder / self.name
        self.home = self.folder / "home"  # As seen from the laptop.
        self._cable = f"v{number}"
        self._mac = f"02:00:00:00:00:{number:02x}"
        self._process = None
        self._config = {
            **{key: getattr(self, key) for key in ("name", "address", "address6", "interface")},
            "folder": str(self.folder),
            "home": home,
            "keep": sorted({sys.prefix, sys.base_prefix, *bed.shown} - {"/usr"}),
            # A host has only what gpulaunch ships to it.
            "hide": [str(_PROJECT / "launcher"), str(_PROJECT / "training"), *hide],
        }
        (self.home / ".ssh").mkdir(0o700, parents=True)
        (self.home / ".ssh/authorized_keys").write_text(f"{bed.public_key} laptop\n")
        _run("chown", "-R", f"{UID}:{UID}", self.home)
        etc = self.folder / "etc"
        etc.mkdir()
        self.new_host_key()
        for name, text in {
            "passwd": "root:*:0:0::/root:/bin/bash\nsshd:*:100:100::/run/sshd:/bin/false\n"
            f"{USER}:*:{UID}:{UID}::{home}:{shell}\n",
            "group": f"root:x:0:\ntty:x:5:\n{USER}:x:{UID}:\n",
            "hosts": f"127.0.0.1 localhost\n127.0.1.1 {self.name}\n",
            "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
            "sshd_config": f"Port {port}\nHostKey /run/host/key\nPidFile none\nUsePAM no\n"
            "PasswordAuthentication no\nPrintMotd no\nSubsystem sftp internal-sftp\n"
            f"SetEnv AWS_EC2_METADATA_DISABLED=true LC_GPULAUNCH_TESTS=1\n{key_exchange()}\n",
        }.items():
            (etc / name).write_text(text)

    def new_host_key(self):
        self.host_key = new_key(self.folder / "etc/key")

    def start(self):
        """Boot, with the home folder as it was."""
        log = self.folder / "etc/sshd.log"
        log.write_text("")
        boot = [sys.executable, "-I", "-S", Path(__file__).with_name("boot.py")]
        self._process = subprocess.Popen(
            ["unshare", "-nmuipf", "--mount-proc", "--kill-child", *boot],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env={"PATH": _PATH},
            text=True,
            start_new_session=True,
        )
        self._process.stdout.readline()
        pid = self._process.pid
        self._init = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())
        _ip(
            f"link add {self._cable} type veth peer name {self.interface} address {self._mac}"
            f" netns {self._init}",
            f"link set {self._cable} master br0 up",
        )
        print(json.dumps(self._config), file=self._process.stdin, flush=True)
        while "listening on" not in log.read_text():
            assert self._process.poll() is None, self._process.stderr.read() + log.read_text()
            time.sleep(0.01)

    def kill(self):
        """Its processes die, and their peers are told."""
        if self._process:
            process, self._process = self._process, None
            if process.poll() is None:
                os.kill(self._init, signal.SIGKILL)
            process.communicate()
            _run("ip", "link", "delete", self._cable, check=False)

    def freeze(self):
        """It loses power: its peers hear nothing."""
        self.cut()
        self.kill()

    def cut(self):
        _ip(f"link set {self._cable} nomaster")

    def heal(self):
        _ip(f"link set {self._cable} master br0")

    def isolate(self):
        """It still reaches the laptop, but no other host that is isolated."""
        _run("bridge", "link", "set", "dev", self._cable, "isolated", "on")

    def root(self, script):
        """Run shell text as root inside the host."""
        return _run("nsenter", "--target", self._init, "--all", "sh", "-ec", script).stdout

    def stop_sshd(self):
        """Returns once the port is closed."""
        self.root("pkill -KILL --parent 1 -x sshd; while ss -Hltn | grep -q .; do sleep .01; done")

    def power_off(self):
        """From inside, which may end the command before it has a status."""
        _run("nsenter", "--target", self._init, "--all", "poweroff", check=False)

    def write(self, name, text, mode=0o644):
        path = self.home / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        path.chmod(mode)
        _run("chown", "-hR", f"{self.uid}:{self.uid}", self.home)
        return path

    def files(self):
        return sorted(str(path.relative_to(self.home)) for path in find(self.home))

    def processes(self):
        """The command lines of the user's processes, apart from sshd's."""
        lines = self.root(f"ps -u {self.uid} -ww -o args= || true").splitlines()
        return [line for line in lines if not line.startswith("sshd")]


def key_exchange():
    """The line of sshd_config that spares tests sntrup761, three quarters of a login's work.

    Benchmarks keep it, since it is OpenSSH's first choice and so is what users wait for.
    """
    return "KexAlgorithms -sntrup761*" if "LC_GPULAUNCH_TESTS" in os.environ else ""


def new_key(path):
    """Write a private key, and return its public half."""
    key, ssh = Ed25519PrivateKey.generate(), serialization.PrivateFormat.OpenSSH
    path.write_bytes(
        key.private_bytes(serialization.Encoding.PEM, ssh, serialization.NoEncryption())
    )
    path.chmod(0o600)
    public = key.public_key()
    return public.public_bytes(
        serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
    ).decode()


def _ip(*commands):
    _run("ip", "-batch", "-", input="\n".join(commands))


def _run(*argv, check=True, input=None):
    done = subprocess.run(
        list(map(str, argv)), input=input, capture_output=True, text=True, env={"PATH": _PATH}
    )
    assert not (check and done.returncode), f"{argv}: {done.stderr}"
    return done
