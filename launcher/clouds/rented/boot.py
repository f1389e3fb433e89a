"""Waiting for new machines to boot, and the first login to each."""

import json
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Interface
from typing import TYPE_CHECKING, Any

from ... import kept_code
from ...agent import watchdog
from ...errors import CloudError, MachineError, Unreachable
from ...formatting import machines_text
from ...parallel import combine
from ...plan.facts import Facts
from ...remote.channel import Channel
from ...remote.stream import STARTER, Stream, WatchedStream
from ...timeouts import boot_seconds, reconnect_seconds, settle_seconds, silence_seconds
from ..base import RUNNING, STOPPED, Machine, Observer
from . import access, console, limits, listing, mirrors, tags, topology, user_data
from .access import Keys, Pin, new_pair
from .ledger import Ledger
from .service import CAPACITY, GONE, Instance, Refusal, Service

if TYPE_CHECKING:
    from ...remote.paramiko_ssh import Login, ParamikoSsh

_LONG_LAG = 5  # Times the usual.
_SILENT_SECONDS = 180
# OpenSSH 9.8 and later count this against an address for each refusal, and shut it out at 15 s.
_PENALTY_SECONDS = 5
_CHECK = (
    "Check that --ssh-range, the security group and the subnet let this computer reach port 22."
)
_CHECK_VPN = (
    "Check that your VPN is up and routes to the subnet, and that --ssh-range and the security "
    "group let its addresses reach port 22."
)

_NVIDIA_SMI_SECONDS = 180  # Its first call loads the driver on every GPU.
_REPORT = b"gpulaunch report "
# The key in the user data is the same on all machines, and any process on one can read it.
_REPLACE_HOST_KEY = """\
key=/etc/ssh/ssh_host_ed25519_key
umask 077; read -r public; cat >$key.new
mv $key.new $key; echo "$public" >$key.pub; chmod 644 $key.pub
systemctl reload ssh 2>/dev/null || systemctl reload sshd
"""
# cloud-init starts it only after all of the image's own services, and one of those may hang.
_START_WATCHDOG = f"""\
unit={user_data.SERVICE}
systemctl is-active -q $unit || timeout 60 systemctl enable --now $unit
"""
_PROGRAM = """
import json, select
def as_root(script, text=""):
    sudo = ["sudo", "-n"] if os.getuid() else []
    try:
        argv = sudo + ["sh", "-ec", script]
        done = subprocess.run(argv, input=text.encode(), capture_output=True)
        return done.returncode and (done.stderr.decode(errors="replace").strip() or "it failed")
    except OSError as error:
        return str(error)
def first_login(key_script, keys, watchdog_script, limits_file, limits, seconds):
    with open(os.path.expanduser("~/" + limits_file), "w") as file:
        file.write(limits)
    problems = dict(watchdog=as_root(watchdog_script), problem=as_root(key_script, keys))
    print("\\n%s" + json.dumps(dict(host(seconds), **problems)), flush=True)
def linger(starter, seconds):
    if select.select([sys.stdin], [], [], seconds)[0]:
        exec(starter, {})
"""
_LINGER_SECONDS = 30  # The watchdog takes the waiting process for somebody's work.

# A machine's first channel takes these over, which saves a key exchange and a start of Python.
_streams: dict[str, Stream] = {}


class BootWaiter:
    """Logs in to each of some new machines as soon as it runs. One poll serves all."""

    def __init__(
        self, service: Service, ledger: Ledger, ids: Sequence[str], observer: Observer
    ) -> None:
        self._service = service
        self._ledger = ledger
        self._ids = set(ids)
        self._observer = observer
        self._began = time.monotonic()
        self._threads: dict[str, threading.Thread] = {}
        self._admitted: set[str] = set()
        self._failures: dict[int, Exception] = {}
        self._changed = threading.Event()
        self._over = threading.Event()
        self._is_numbered = False
        self._awaits_topology = topology.is_due(service, ledger)
        self._first_running: float | None = None

    def wait(self) -> None:
        """Wait until all accept logins. Raises Refusal if the cloud takes a machine back."""
        next_poll = 0.0
        pause = 0.25
        next_word = self._began + _SILENT_SECONDS
        try:
            while self._admitted != self._ids:
                self._observer.check()
                if time.monotonic() >= next_poll or self._failures:
                    self._poll()  # A failed login may only be the sign of a machine's end.
                    pause = min(pause * 1.5, 5)
                    next_poll = time.monotonic() + pause
                if self._failures:
                    raise combine(dict(self._failures))
                if time.monotonic() > self._began + boot_seconds():
                    raise self._too_slow()
                if time.monotonic() > next_word:
                    next_word += _SILENT_SECONDS
                    count = f"{len(self._admitted)} of {len(self._ids)}"
                    advice = "" if self._admitted else self._advice()
                    self._observer.say(f"{count} accept logins. {advice}")
                self._changed.wait(0.1)
                self._changed.clear()
        finally:
            self._over.set()

    def _poll(self) -> None:
        ledger = self._ledger
        is_late = time.monotonic() > self._began + settle_seconds()
        listed = {i.id: i for i in listing.refresh(self._service, ledger) if i.id in self._ids}
        for instance in listed.values():
            # A new machine may read as stopped on its way up.
            if instance.state == GONE or (instance.state == STOPPED and is_late):
                why = instance.reason or "it gave no reason"
                problem = f"{instance.id} ended while it was starting: {why}"
                if instance.remedy:
                    raise CloudError(problem, instance.remedy)
                raise Refusal(CAPACITY, problem)
        missing = self._ids - listed.keys()
        # While none of a request has been listed, it is the listing that is behind.
        since = (ledger.pending.listed or time.time()) if ledger.pending else None
        if missing and (time.time() > since + settle_seconds() if since else is_late):
            raise Refusal(CAPACITY, f"{min(missing)} vanished while it was starting")
        if not listed and time.monotonic() > self._began + _LONG_LAG * settle_seconds():
            raise CloudError(f"{self._service.title} does not list the machines that it made")
        if missing or not ledger.template:
            return  # Each machine is told the addresses of all.
        self._number(list(listed.values()))
        running = [i for i in listed.values() if i.state == RUNNING and i.id not in self._threads]
        if self._awaits_topology and not self._renumber(running):
            return
        is_private = ledger.template.rental.is_private
        if hidden := [i for i in running if not (is_private or i.public_address)]:
            addresses = self._service.assign_public_ip(hidden)
            running = [
                replace(i, public_address=addresses.get(i.id, i.public_address)) for i in running
            ]
            with ledger.edit():
                ledger.seen |= {instance.id: instance for instance in running}
        for instance in running:
            self._threads[instance.id] = threading.Thread(
                target=self._admit, args=[instance], daemon=True
            )
            self._threads[instance.id].start()

    def _number(self, listed: Sequence[Instance]) -> None:
        """Give the machines their indexes by id, if their positions do not tell them apart."""
        ledger = self._ledger
        is_sound = sorted(instance.position for instance in listed) == list(range(len(listed)))
        if is_sound or not ledger.pending or self._is_numbered:
            return
        self._is_numbered = True
        indexes = dict(zip(sorted(self._ids), sorted(ledger.pending.indexes), strict=True))
        indexes = {id: ledger.indexes.get(id, index) for id, index in indexes.items()}
        topology.set_indexes(self._service, ledger, listed[0].region, indexes, self._observer.say)

    def _renumber(self, running: Sequence[Instance]) -> bool:
        """Order them by topology, which is known once all run. Return whether logins may begin."""
        if not running:
            return False
        self._first_running = self._first_running or time.monotonic()
        is_all = len(running) == len(self._ids)
        if is_all or time.monotonic() > self._first_running + settle_seconds():
            self._awaits_topology = False
            topology.renumber(self._service, self._ledger, running, self._observer.say)
        return not self._awaits_topology

    def _advice(self) -> str:
        rental = self._ledger.template.rental if self._ledger.template else None
        return _CHECK_VPN if rental and rental.private_ip and not rental.is_proxied else _CHECK

    def _admit(self, instance: Instance) -> None:
        try:
            while not self._try(instance):
                pass
        except Exception as error:
            self._failures[self._ledger.index_of(instance)] = error
        else:
            try:
                self._observer.ready(listing.machine(self._ledger, instance))
            finally:
                self._admitted.add(instance.id)
        self._changed.set()

    def _try(self, instance: Instance) -> bool:
        """Return False if the connection broke half-way, as it may when sshd restarts."""
        try:
            _first_login(self._service, self._ledger, instance, self._observer, self._over)
        except Unreachable:
            if self._over.wait(0.5):
                raise
            return False
        return True

    def _too_slow(self) -> MachineError:
        self._over.set()
        for thread in self._threads.values():
            thread.join(1)
        late = [self._ledger.seen[i] for i in self._ids - self._admitted if i in self._ledger.seen]
        if running := [instance for instance in late if instance.state == RUNNING]:
            first = min(running, key=self._ledger.index_of)
            self._observer.say(console.report(self._service, self._ledger, first))
        return MachineError(
            f"{machines_text(map(self._ledger.index_of, late))} did not accept a login "
            f"within {boot_seconds():g} s",
            *(str(error).split("\n")[0] for error in list(self._failures.values())[:1]),
            self._advice(),
        )


def refuse_twin(service: Service, ledger: Ledger, region: str) -> None:
    """Raise if this is the later of two jobs that got one name from two clients at once."""
    first: dict[str, float] = {}
    with suppress(CloudError):
        for instance in service.instances(region, {tags.OWNER: ledger.owner, tags.JOB: ledger.job}):
            if instance.state != GONE:
                job_id = instance.tags.get(tags.JOB_ID, "")
                first[job_id] = min(instance.created, first.get(job_id, instance.created))
    if ledger.job_id in first and min(first, key=lambda key: (first[key], key)) != ledger.job_id:
        raise name_taken(service, ledger.job, region)


def name_taken(service: Service, job: str, region: str) -> MachineError:
    return MachineError(
        f"a job of yours called {job} exists in {region}, and its keys are not on this computer",
        f"Choose another name, or release it: gpulaunch down {job} --cloud {service.name}",
    )


def connect(cloud: str, machine: Machine) -> Channel:
    """Start the agent, over the stream of the first login if that is still open."""
    if stream := _streams.pop(machine.id, None):
        with suppress(Unreachable):
            return Channel(stream, machine.label, machine.facts)
    return access.channel(cloud, machine)


def _first_login(
    service: Service, ledger: Ledger, instance: Instance, observer: Observer, over: threading.Event
) -> None:
    """Wait for sshd, give the machine a host key of its own, and pin that and what it has.

    It waits until `over` is set. Safe to repeat.
    """
    keys = Keys(ledger.folder)
    label = listing.machine(ledger, instance, with_pins=False).label
    pin = keys.pin(instance.id) or Pin([keys.secrets(service.key_kind).boot.public])
    login = _log_in(access.paramiko_ssh(ledger, instance, pin), label, over)
    try:
        if pin.facts:
            login.close()
        else:
            stream = login.open(is_last=True)
            own = new_pair("ed25519")
            keys.set_pin(instance.id, Pin([*pin.host_keys, own.public]))
            report = _probe(stream, label, f"{own.public}\n{own.private}", ledger)
            if report["problem"]:
                observer.say(f"warning: {label} keeps its first host key: {report['problem']}")
            if report["watchdog"]:
                observer.say(
                    f"warning: {label} may not end by itself at a deadline or when it is idle, "
                    f"as its watchdog did not start: {report['watchdog']}"
                )
            facts = _facts(service, ledger, instance, report, observer)
            host_keys = [*(pin.host_keys if report["problem"] else ()), own.public]
            keys.set_pin(instance.id, Pin(host_keys, facts, report["python"]))
            _streams[instance.id] = stream
    except BaseException:
        login.close()
        raise


def _log_in(ssh: "ParamikoSsh", label: str, over: threading.Event) -> "Login":
    # A machine that is booting drops packets, and TCP would wait ever longer between its tries.
    ssh = replace(ssh, connect_timeout=1)
    give_up = None
    refusals = 0
    while True:
        try:
            return ssh.log_in(label)
        except MachineError as error:
            pause = 1 if ssh.proxy else 0.1
            # sshd may answer before cloud-init has given it the keys, but not for long.
            if not isinstance(error, Unreachable):
                give_up = give_up or time.monotonic() + reconnect_seconds()
                refusals += 1
                pause = min(refusals**2, _PENALTY_SECONDS)
            if over.wait(pause) or (give_up and time.monotonic() > give_up):
                raise


def _probe(stream: Stream, label: str, keys: str, ledger: Ledger) -> dict[str, Any]:
    text = json.dumps(limits.for_watchdog(ledger))
    arguments = (
        _REPLACE_HOST_KEY,
        keys,
        _START_WATCHDOG,
        watchdog.LIMITS_FILE,
        text,
        _NVIDIA_SMI_SECONDS,
    )
    source = kept_code.read("common/probe.py") + _PROGRAM % _REPORT.decode()
    watched = WatchedStream(stream, label, _NVIDIA_SMI_SECONDS + silence_seconds())
    watched.start(f"{source}\nfirst_login(*{arguments!r})\nlinger({STARTER!r}, {_LINGER_SECONDS})")
    report: dict[str, Any] = json.loads(watched.read_until(_REPORT).removeprefix(_REPORT))
    watched.detach()
    if not report["has_bash"]:
        raise MachineError(f"{label} has no bash", "Choose another --image.")
    if report["gpus"] is None:
        raise MachineError(f"nvidia-smi does not answer on {label}")
    return report


def _facts(
    service: Service, ledger: Ledger, instance: Instance, report: dict[str, Any], observer: Observer
) -> Facts:
    assert ledger.template
    template = ledger.template
    index = ledger.index_of(instance)
    interfaces = [(name, IPv4Interface(text)) for name, text in report["interfaces"]]
    own = [pair for pair in interfaces if str(pair[1].ip) == instance.private_address]
    if not own:
        raise MachineError(f"no interface of machine {index} has its address")
    if report["gpus"] < template.type.gpus:
        observer.say(
            f"warning: nvidia-smi shows {report['gpus']} of the {template.type.gpus} GPUs that "
            f"machine {index} is billed for. Its image may lack the driver."
        )
    return Facts(
        index=index,
        address=instance.private_address,
        interface=own[0][0],
        network=str(own[0][1].network),
        home=report["home"],
        folder=report["home"],
        user=report["user"],
        gpus=report["gpus"],
        cpus=report["cpus"],
        efa=template.fabric and service.fabric_name == "EFA",
        identity=mirrors.variables(service, instance.region, template),
        metadata=service.name,
        activate=template.activate,
        billed_gpus=template.type.cuda_gpus,
    )
