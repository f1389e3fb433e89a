"""The instances of a simulated cloud, from launch to termination."""

import ipaddress
import itertools
import math
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

from ..bed import _ip
from .host import LAPTOP, PUBLIC_RANGE, CloudHost
from .image import Image
from .metadata import Metadata


@dataclass(eq=False)
class Instance:
    id: str
    region: str
    zone: str
    type: str
    market: str  # spot, on-demand, or one of the cloud's own.
    private_ip: str
    tags: dict = field(default_factory=dict)
    image: Image = field(default_factory=Image, repr=False)
    user_data: str = field(default="", repr=False)
    keys: list = field(default_factory=list, repr=False)  # From a key pair.
    groups: list = field(default_factory=list)
    public_ip: str | None = None
    on_shutdown: str = "stop"  # Or terminate.
    tokens_required: bool = False
    stranger: bool = False  # Somebody else's: it gets no host, and is no leftover.
    details: dict = field(default_factory=dict, repr=False)  # The cloud's own.
    # The rest is kept by Fleet.
    state: str = "pending"  # running, stopping, stopped, shutting-down, terminated
    reason: str | None = None  # Why it ended: user, shutdown, reclaimed or failed.
    launched_at: float = field(default_factory=time.time)
    ended_at: float | None = None  # When it began to stop or terminate.
    host: CloudHost | None = field(default=None, repr=False)
    metadata: Metadata | None = field(default=None, repr=False)
    unlisted: int = 0  # Listings that will still miss it.

    @property
    def living(self):
        return self.state not in ("shutting-down", "terminated")


class Fleet:
    """Each instance has a thread that takes it through its slow steps, one after the other."""

    def __init__(self, bed, boot):
        self.bed = bed
        self.instances = {}
        self.boot = boot  # Without hosts, instances only change state.
        self.programs = {}  # Added to every image: {"nvidia-smi": script}.
        self.driver_files = None  # See gpus.install.
        # Seconds: while pending; from running until sshd listens; while stopping or terminating.
        self.boot_delay = self.sshd_delay = self.shutdown_delay = 0
        self.reuse_addresses = False
        self.console_of = lambda instance: ""  # What it has written to its serial console.
        self._changed = threading.Condition(self.lock)
        self._workers, self._timers, self._deaths = {}, [], []
        self._addresses = (str(a) for a in ipaddress.ip_network(PUBLIC_RANGE).hosts())
        self._freed, self._next_private = [], {}
        self._lag = 0
        self._closed = False
        self._cores = threading.Semaphore(4)
        _ip(f"address replace {LAPTOP}/16 dev br0")

    def rules(self, instance):
        """The Rules that its security groups come to."""
        raise NotImplementedError

    def state_changed(self, instance):
        """For what goes with a state, such as disks and addresses. The lock is held."""

    def give_role(self, instance):
        """Put the keys of its role, if it has one, in its metadata. The lock is held."""

    def living(self):
        with self.lock:
            return [i for i in self.instances.values() if i.living and not i.stranger]

    def read_lag(self, listings):
        """Instances launched from now on are missing from that many listings of their region."""
        self._lag = listings

    def die_while_starting(self, launches=1, zone=None, reason="failed"):
        """The last instance of each of the next launches is accepted, but never runs."""
        self._deaths += [zone] * launches
        self._death_reason = reason

    def notice(self, instance, seconds):
        instance.metadata.ends_at = math.ceil(time.time() + seconds)
        self.later(instance.metadata.ends_at - time.time(), self.terminate, instance, "reclaimed")

    def reclaim(self, instance):
        """With no warning, and its peers hear nothing."""
        if instance.host:
            instance.host.freeze()
        self.terminate(instance, "reclaimed")

    @contextmanager
    def vpn(self):
        """Give the laptop a route to the private addresses. Security groups still apply."""
        blocks = ("172.31.0.0/16", "10.128.0.0/16")
        _ip(*(f"route add {block} dev br0 src {LAPTOP}" for block in blocks))
        try:
            yield
        finally:
            _ip(*(f"route delete {block}" for block in blocks))

    def reboot(self, instance):
        self._queue(instance, self._reboot)

    def later(self, seconds, function, *arguments):
        timer = threading.Timer(seconds, function, arguments)
        timer.daemon = True
        self._timers.append(timer)
        timer.start()

    def settle(self, instances=None):
        """Wait until these instances, or all, have finished what they were doing."""
        instances = list(self._workers) if instances is None else instances
        for step in [self._workers[instance].submit(int) for instance in instances]:
            step.result()

    def private_address(self, cidr):
        number = next(self._next_private.setdefault(cidr, itertools.count(4)))
        return str(ipaddress.ip_network(cidr)[number])

    def public_address(self):
        return self._freed.pop() if self.reuse_addresses and self._freed else next(self._addresses)

    def free_address(self, address):
        self._freed.append(address)

    def listing(self, region):
        """The instances that one listing shows, terminated ones included."""
        here = [i for i in self.instances.values() if i.region == region]
        shown = [i for i in here if not i.unlisted]
        for instance in here:
            instance.unlisted = max(0, instance.unlisted - 1)
        return shown

    def launch(self, instances):
        doomed = [zone for zone in self._deaths if zone in (None, instances[0].zone)][:1]
        for zone in doomed:
            self._deaths.remove(zone)
        for instance in instances:
            self.instances[instance.id] = instance
            self._workers[instance] = ThreadPoolExecutor(1)
            instance.unlisted = 0 if instance.stranger else self._lag
            facts = {"instance-id": instance.id}
            instance.metadata = Metadata(self.name, facts, instance.tokens_required)
            self.give_role(instance)
            if self.boot and not instance.stranger:
                instance.host = self._new_host(instance)
        self.update_network()
        for instance in instances:
            self._queue(instance, self._die if doomed and instance is instances[-1] else self._boot)

    def start(self, instance):
        instance.reason = instance.ended_at = None
        self._enter(instance, "pending")
        self._queue(instance, self._boot)

    def stop(self, instance, reason="user"):
        with self.lock:
            if instance.state in ("pending", "running"):
                instance.reason = reason
                self._enter(instance, "stopping")
                self._queue(instance, self._halt, "stopping", "stopped")

    def terminate(self, instance, reason="user"):
        with self.lock:
            if instance.living:
                instance.reason = reason
                self._enter(instance, "shutting-down")
                self._queue(instance, self._halt, "shutting-down", "terminated")

    def update_network(self):
        """Call it after a change to groups, their rules or public addresses."""
        with self.lock:
            for instance in self.living():
                if instance.host:
                    instance.host.set_network(instance.public_ip, self.rules(instance))

    def _new_host(self, instance):
        def halted(how):
            if how == "reboot":
                self.reboot(instance)
            else:
                getattr(self, instance.on_shutdown)(instance, "shutdown")

        image = replace(instance.image, programs=instance.image.programs | self.programs)
        if self.driver_files:
            image = replace(image, driver=self.driver_files(self.types[instance.type]))
        given = (instance.metadata, instance.user_data, instance.keys)
        return CloudHost(self.bed, instance.private_ip, image, *given, halted)

    def _enter(self, instance, state):
        with self.lock:
            instance.state = state
            if state in ("stopping", "shutting-down"):
                instance.ended_at = time.time()
            self.state_changed(instance)
            if instance.host and instance.host.public_address != instance.public_ip:
                instance.host.set_network(instance.public_ip, self.rules(instance))
            self._changed.notify_all()

    def _queue(self, instance, step, *arguments):
        def guarded():
            try:
                step(instance, *arguments)
            except Exception:
                self.bugs.append(traceback.format_exc())

        with self.lock:
            if not self._closed:
                self._workers[instance].submit(guarded)

    def _stays(self, instance, state, delay):
        """Wait out the delay of that name, which a test may shorten meanwhile with `hurry`."""
        began = time.monotonic()
        with self.lock:
            while instance.state == state and not self._closed:
                left = began + getattr(self, delay) - time.monotonic()
                if left <= 0:
                    return True
                self._changed.wait(min(left, 3600))
        return False

    def hurry(self):
        """End all delays, those under way too."""
        with self.lock:
            self.boot_delay = self.sshd_delay = self.shutdown_delay = 0
            self._changed.notify_all()

    def _boot(self, instance):
        if not self._stays(instance, "pending", "boot_delay"):
            return
        if instance.host:
            with self._cores:
                instance.host.power_on()
        with self.lock:
            if instance.state == "pending":
                self._enter(instance, "running")
        if instance.host and self._stays(instance, "running", "sshd_delay"):
            instance.host.finish_booting()

    def _die(self, instance):
        if self._stays(instance, "pending", "boot_delay"):
            self.terminate(instance, self._death_reason)

    def _reboot(self, instance):
        if instance.host and instance.state == "running":
            instance.host.kill()
            instance.host.start()

    def _halt(self, instance, during, after):
        if instance.host:
            instance.host.kill()
        with self.lock:
            if self._stays(instance, during, "shutdown_delay"):
                self._enter(instance, after)

    def _close_fleet(self):
        with self.lock:
            self._closed = True
            self._changed.notify_all()
        for timer in self._timers:
            timer.cancel()
        for instance, worker in self._workers.items():
            worker.shutdown(cancel_futures=True)
            if instance.host:
                instance.host.kill()
