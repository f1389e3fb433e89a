"""A test host as a cloud makes one: its own disk, a private address, and a firewall with NAT."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from ..bed import _PATH, _PROJECT, Host, _ip, _run, why_not
from . import image as images
from . import userdata

# The range is set aside for tests (RFC 2544). The laptop has no route to private addresses.
PUBLIC_RANGE, LAPTOP = "198.18.0.0/16", "198.18.255.254"


class Rule(NamedTuple):
    """Traffic that a host lets in."""

    source: str  # An address or a range.
    protocol: str = "all"  # Or tcp, udp, icmp.
    first_port: int = 0
    last_port: int = 65535


@cache
def why_no_cloud():
    missing = [name for name in ("sudo", "nft", "pivot_root") if not shutil.which(name, path=_PATH)]
    return why_not() or (f"cloud hosts need {missing[0]}" if missing else None)


class CloudHost(Host):
    """Like a real one, it sees only its private address. `disk` is its / apart from /etc and /usr,
    which `root()` reads."""

    def __init__(self, bed, address, image, metadata, user_data="", keys=(), on_halt=None):
        number = len(bed.cloud_hosts) + 1
        bed.cloud_hosts.append(self)
        self.name = "ip-" + address.replace(".", "-")
        self.address, self.public_address = address, None
        self.nat_address = None  # With no public one, the source of its connections to the laptop.
        self.interface = "ens5"
        self._shown = list(bed.shown)
        self.image, self.metadata = image, metadata
        self.folder = bed.folder / f"cloud-{number}"
        self.disk = self.folder / "disk"
        self.home = self.disk / image.home[1:]
        self.uid = image.uid
        self.boots = 0
        self.listening_at = None  # By time.monotonic().
        self._user_data, self._keys, self._on_halt = user_data, list(keys), on_halt
        self._cable = f"c{number}"
        self._mac = f"02:01:00:00:{number >> 8:02x}:{number & 255:02x}"
        self._process = None
        self._rules, self._applied = (), None
        self._lock = threading.RLock()

    def start(self):
        self.power_on()
        self.finish_booting()

    def power_on(self):
        """Bring its network up. Port 22 refuses connections until `finish_booting`."""
        if not self.folder.exists():
            images.install(self.image, self.folder, self.name, self.metadata.environment)
        init = ["/usr/bin/python3", "-EsSB", Path(__file__).with_name("guest") / "init.py"]
        with self._lock, open(self.folder / "console.log", "a") as console:
            self._process = process = subprocess.Popen(
                ["unshare", "-nmuipf", "--kill-child", *init],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=console,
                env={"PATH": _PATH},
                text=True,
                start_new_session=True,
            )
            self._expect(process, "born")
            self._init = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
            self._applied = None
            self._apply_network()
            _ip(
                f"link add {self._cable} type veth peer name {self.interface} address {self._mac}"
                f" netns {self._init}",
                f"link set {self._cable} master br0 up",
            )
            print(json.dumps(self._description()), file=process.stdin, flush=True)
            self._expect(process, "powered")
            self.metadata.serve(self._init)
            self.boots += 1

    def finish_booting(self):
        with self._lock:
            if process := self._process:
                print(file=process.stdin, flush=True)
                self._expect(process, "listening")
                self.listening_at = time.monotonic()
                threading.Thread(target=self._await_halt, args=[process], daemon=True).start()

    def kill(self):
        with self._lock:
            if self._process:
                process, self._process = self._process, None
                self.metadata.close()
                if process.poll() is None:
                    with contextlib.suppress(ProcessLookupError):  # It is halting by itself.
                        os.kill(self._init, signal.SIGKILL)
                process.stdin.close()
                process.wait()
                _run("ip", "link", "delete", self._cable, check=False)

    def freeze(self):
        with self._lock:
            if self._process:
                _run("ip", "link", "set", self._cable, "nomaster", check=False)
                self.kill()

    def set_network(self, public_address, rules):
        with self._lock:
            self.public_address, self._rules = public_address, tuple(rules)
            if self._process:
                self._apply_network()

    def complaints(self):
        """What it was asked to do that its stand-ins do not know, or that failed while booting."""
        path = self.disk / "var/log/complaints"
        return path.read_text().splitlines() if path.exists() else []

    def console(self):
        return (self.folder / "console.log").read_text()

    def _description(self):
        keep = sorted({sys.prefix, sys.base_prefix} - {"/usr"}) if self.image.pytorch else []
        return {
            **{key: getattr(self, key) for key in ("name", "address", "interface")},
            "folder": str(self.folder),
            "laptop": LAPTOP,
            "keep": [*keep, *self._shown],
            "hide": [str(_PROJECT / "launcher"), str(_PROJECT / "training")],
            "user": self.image.user,
            "keys": self._keys,
            "user_data": userdata.parse(self._user_data),
            "environment": {"PATH": images.PATH, **self.metadata.environment},
        }

    def _expect(self, process, word):
        assert process.stdout.readline().strip() == word, self.console()

    def _await_halt(self, process):
        with process.stdout:
            how = process.stdout.readline().strip()
        if how and self._on_halt:
            self._on_halt(how)

    def _apply_network(self):
        wanted = (self.public_address, self.nat_address, self._rules)
        if wanted == self._applied:
            return
        self._applied = wanted
        script = _firewall(self.address, *wanted)
        done = _run("nsenter", "-t", self._init, "-n", "nft", "-f", "-", input=script, check=False)
        assert not done.returncode or "nsenter:" in done.stderr, done.stderr  # It may have halted.
        if outer := self.public_address or self.nat_address:
            _ip(f"neighbour replace {outer} lladdr {self._mac} dev br0 nud permanent")


def _firewall(private, public, nat, rules):
    """What is not let in is dropped in silence, and replies always pass, as with a real group."""
    outer, sources = public or nat, {}
    for source, *kind in rules:
        sources.setdefault(tuple(kind), set()).add(source)
    admitted = "\n".join(
        f"ip saddr {{ {', '.join(sorted(addresses))} }} {_traffic(*kind)} accept"
        for kind, addresses in sources.items()
    )
    return f"""
        flush ruleset
        table ip cloud {{
            chain edge {{
                type filter hook prerouting priority -300
                ip saddr {LAPTOP} ip daddr != {{ {private}, {outer or private} }} drop
            }}
            chain inward {{
                type nat hook prerouting priority -100
                {f"ip daddr {nat} drop" if nat else ""}
                ip saddr {LAPTOP} dnat to {private}
            }}
            chain outward {{
                type nat hook postrouting priority 100
                {f"ip daddr {LAPTOP} snat to {outer}" if outer else ""}
            }}
            chain admit {{
                type filter hook input priority 0; policy drop
                iifname lo accept
                ct state established,related accept
                {admitted}
            }}
        }}
    """


def _traffic(protocol, first_port, last_port):
    if protocol in ("tcp", "udp"):
        return f"{protocol} dport {first_port}-{last_port}"
    return "" if protocol == "all" else f"ip protocol {protocol}"
