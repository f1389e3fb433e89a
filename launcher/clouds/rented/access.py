"""A job's keys, and the ways to log in to its machines.

Only the machine's pinned host key counts, and but for a controller only the job's own key.
"""

import os
import re
import shlex
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from ... import records
from ...common.state_files import write_private
from ...errors import MachineError
from ...plan.facts import Facts
from ...remote.channel import Channel
from ...remote.openssh import PinnedSsh
from ...spec import hosts
from ..base import RUNNING, STOPPED, Machine
from .ledger import ControllerLedger, Ledger, MachineTemplate, ledger_of
from .service import STOPPING, Instance

if TYPE_CHECKING:
    from ...remote.paramiko_ssh import ParamikoSsh


@dataclass(frozen=True)
class Pair:
    """An SSH key, as OpenSSH writes it."""

    private: str
    public: str


@dataclass(frozen=True)
class Secrets:
    """What goes into user data."""

    login: str  # The public half.
    boot: Pair
    # With which the machines' watchdogs sign what they tell each other.
    watchdog: str = field(metadata=records.stored_as("guard"))


@dataclass(frozen=True)
class Pin:
    """What is known of one machine from logging in to it."""

    host_keys: list[str]  # More than one only while the key is being replaced.
    facts: Facts | None = None  # Once it has been replaced.
    python: str | None = None


class Keys:
    """A job's keys: its login, the host key that machines boot with, and each one's own."""

    def __init__(self, folder: Path) -> None:
        self.login = folder / "key"
        self._secrets = folder / "secrets.json"
        self._folder = folder

    def secrets(self, kind: str) -> Secrets:
        """Return the job's secrets, which are made on first use."""
        if not self._secrets.exists():
            login = new_pair(kind)
            write_private(str(self.login), login.private.encode())
            secrets = Secrets(login.public, new_pair("ed25519"), os.urandom(16).hex())
            records.write_record(self._secrets, secrets)
        return records.read_record(self._secrets, Secrets)

    def pin(self, instance: str) -> Pin | None:
        with suppress(FileNotFoundError):
            return records.read_record(self._folder / f"{instance}.json", Pin)
        return None

    def set_pin(self, instance: str, pin: Pin) -> None:
        lines = "".join(f"{instance} {key}\n" for key in pin.host_keys)
        write_private(str(self.known_hosts(instance)), lines.encode())
        records.write_record(self._folder / f"{instance}.json", pin)

    def drop_pin(self, instance: str) -> None:
        for path in (self._folder / f"{instance}.json", self.known_hosts(instance)):
            path.unlink(missing_ok=True)

    def known_hosts(self, instance: str) -> Path:
        return self._folder / f"{instance}.known_hosts"


def new_pair(kind: str) -> Pair:
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

    key = (
        rsa.generate_private_key(65537, 3072)
        if kind == "rsa"
        else ed25519.Ed25519PrivateKey.generate()
    )
    private = key.private_bytes(form.Encoding.PEM, form.PrivateFormat.OpenSSH, form.NoEncryption())
    public = key.public_key().public_bytes(form.Encoding.OpenSSH, form.PublicFormat.OpenSSH)
    return Pair(private.decode(), public.decode())


def current(cloud: str, machine: Machine) -> tuple[Ledger, Instance, Pin]:
    """Return a machine as it was last seen. Raises MachineError if it cannot be logged in to."""
    ledger = ledger_of(cloud, machine)
    instance = ledger.seen.get(machine.id) if ledger else None
    if not ledger or not instance:
        raise MachineError(f"{machine.label} is gone")
    if not (ledger.template or ledger.is_controller):
        raise MachineError(
            f"the key to {machine.label} is not on this computer",
            f"From here it can only be stopped, or released: gpulaunch down {machine.job}",
        )
    if instance.state in (STOPPED, STOPPING):
        raise MachineError(f"{machine.label} is stopped", f"Run: gpulaunch start {machine.job}")
    pin = Keys(ledger.folder).pin(machine.id)
    if not pin or not pin.facts:
        raise MachineError(
            f"{machine.label} has not finished starting", f"Run: gpulaunch start {machine.job}"
        )
    return ledger, instance, pin


def channel(cloud: str, machine: Machine) -> Channel:
    """Log in, and start the agent."""
    ledger, instance, pin = current(cloud, machine)
    ssh = paramiko_ssh(ledger, instance, pin) if ledger.template else open_ssh(ledger, instance)
    return Channel(ssh.open(machine.label), machine.label, machine.facts)


def paramiko_ssh(ledger: Ledger, instance: Instance, pin: Pin) -> "ParamikoSsh":
    from ...remote.paramiko_ssh import ParamikoSsh

    assert ledger.template
    return ParamikoSsh(
        address(ledger.template, instance),
        ledger.template.image.user,
        str(Keys(ledger.folder).login),
        "\n".join(pin.host_keys),
        python=pin.python,
        proxy=_proxy(ledger, instance),
    )


def open_ssh(ledger: Ledger, instance: Instance) -> PinnedSsh:
    keys = Keys(ledger.folder)
    if not ledger.template:  # A controller that another computer rented takes the user's own key.
        pin = keys.pin(instance.id)
        assert pin and pin.facts
        return PinnedSsh(
            instance.public_address or instance.private_address,
            pin.facts.user,
            known_hosts=str(keys.known_hosts(instance.id)),
            alias=instance.id,
        )
    return PinnedSsh(
        address(ledger.template, instance),
        ledger.template.image.user,
        key_file=str(keys.login),
        known_hosts=str(keys.known_hosts(instance.id)),
        alias=instance.id,
        proxy=_proxy(ledger, instance),
    )


def jump_host(job: Ledger) -> PinnedSsh | None:
    """Return the login to the job's newest controller that ran when it was last seen."""
    found = [
        (controller, instance)
        for controller in ControllerLedger.of_job(job.cloud, job.job)
        for instance in controller.seen.values()
        if instance.state == RUNNING
        and (pin := Keys(controller.folder).pin(instance.id))
        and pin.facts
    ]
    return open_ssh(*max(found, key=lambda pair: pair[1].created)) if found else None


def address(template: MachineTemplate, instance: Instance) -> str:
    is_private = template.rental.is_private or _is_in_our_network(instance)
    return instance.private_address if is_private else instance.public_address


def _is_in_our_network(instance: Instance) -> bool:
    """Return whether this process runs on a controller in the instance's VPC."""
    own = ControllerLedger.own()
    networks = {each.network for each in own.seen.values()} if own else set()
    return bool(instance.network) and instance.network in networks


def _proxy(ledger: Ledger, instance: Instance) -> str:
    """Return shell text that connects its input and output to the machine's sshd."""
    if _is_in_our_network(instance):
        return ""
    template = ledger.template
    assert template
    forward = ["-oBatchMode=yes", "-W", f"{instance.private_address}:22"]
    if template.rental.jumps_through_controller:
        if not (controller := jump_host(ledger)):
            raise MachineError(
                f"{ledger.job} is in a private subnet, and has no running controller to go through",
                f"If its run is still going, this gets one: gpulaunch attach {ledger.job}",
                f"To release the job, run: gpulaunch down {ledger.job}",
            )
        return shlex.join(controller.argv(*forward))
    if template.rental.jump_host:
        # The jump host is the user's own, so their ssh config and known hosts apply to it.
        jump = hosts.parse(template.rental.jump_host)
        options = ["-oForwardAgent=no", *forward]
        if jump.user:
            options += ["-l", jump.user]
        if jump.port:
            options.append(f"-p{jump.port}")
        return shlex.join(["ssh", *options, "--", jump.host])
    words = {"h": instance.private_address, "p": "22", "i": instance.id, "r": template.image.user}
    return re.sub(
        "%([hpir%])",
        lambda match: shlex.quote(words.get(match[1], "%")),
        template.rental.proxy_command,
    )
