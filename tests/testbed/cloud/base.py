"""The controls that are the same for every simulated cloud, so that one test drives them all."""

import os
from contextlib import closing, contextmanager
from functools import partial
from typing import ClassVar
from unittest.mock import patch

from .catalog import Catalog
from .fleet import Fleet
from .metadata import Metadata
from .service import Service


class SimulatedCloud(Service, Catalog, Fleet):
    """Make it in the thread that opened the bed: its API then listens on the laptop's loopback."""

    name: ClassVar[str]
    small: ClassVar[str]  # A type with one GPU.
    large: ClassVar[str]  # A type with eight.
    ENDPOINT_VARIABLE: ClassVar[str]  # It leads the SDK to an address.
    LAUNCH, LIST, TERMINATE = "RunInstances", "DescribeInstances", "TerminateInstances"
    HOLD_QUOTA = ("pending", "running")  # The states in which an instance counts against it.

    def __init__(self, bed, regions, types, boot=True):
        Service.__init__(self)
        Catalog.__init__(self, regions, types)
        Fleet.__init__(self, bed, boot)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.close()
        self._close_fleet()

    @property
    def env(self):
        """The variables that lead the SDK here, with dummy keys and the first region."""
        raise NotImplementedError

    def other_leftovers(self):
        """Descriptions of the disks and addresses that bill, and of whatever else `of_a_job`."""
        raise NotImplementedError

    def add_strangers(self, name):
        """Make an instance, an address, a disk and a group in the first region that are somebody
        else's, and are called `name`. Return a function that describes their present state."""
        raise NotImplementedError

    def role_of(self, instance):
        """The name that it was launched with as its role, if any."""
        raise NotImplementedError

    def role_facts(self, name, instance):
        """A new key of a role for the instance with that id, by its metadata paths. Or nothing."""
        raise NotImplementedError

    def role_variables(self, name):
        """Those that turn the SDK from the user's key to the metadata service."""
        raise NotImplementedError

    def give_role(self, instance):
        """A host with a role also reaches the API, on its own loopback. Repeat it for a new key."""
        if facts := self.role_facts(self.role_of(instance), instance.id):
            instance.metadata.facts |= facts
            variables = {self.ENDPOINT_VARIABLE: f"http://127.0.0.1:{self.port}"}
            answer = partial(self._answer, machine=instance)
            instance.metadata.add_service(self.port, answer, variables)

    @contextmanager
    def reachable_from(self, host):
        """Give one of the bed's hosts a way to the private addresses, and to the API."""
        host.root(f"ip address add 172.31.255.250/16 dev {host.interface}")
        relay = Metadata(self.name)
        relay.add_service(self.port, partial(self._answer, machine=host), {})
        relay.serve(host._init)
        with closing(relay):
            yield

    def add_controller_role(self, owner="", **grants):
        """Do what `gpulaunch init` does, and return the role's name. Keywords are its `Grants`."""
        from gpulaunch.clouds import registry
        from gpulaunch.clouds.roles import Grants
        from gpulaunch.spec.rental import Rental

        roles = registry.roles(self.name)
        plan = roles.plan(roles.owner(Rental(owner=owner)), Grants(**grants))
        roles.make(plan)
        return plan[-1].name

    @contextmanager
    def client_with_role(self, name, owner):
        """The laptop has only this role's keys, from a metadata service on its own loopback."""
        metadata = Metadata(self.name, self.role_facts(name, "i-laptop"))
        metadata.serve(os.getpid())
        variables = {**metadata.environment, **self.role_variables(name), "GPULAUNCH_OWNER": owner}
        with closing(metadata), patch.dict(os.environ, variables):
            yield

    @contextmanager
    def client_cut_off(self, *open_ports):
        """As `Bed.laptop_cut_off`, and only machines reach the API."""
        with self.bed.laptop_cut_off(*open_ports):
            self._is_client_cut_off = True
            try:
                yield
            finally:
                self._is_client_cut_off = False

    def zone_of(self, call):
        """The zone that a launch request names."""
        return call.params.get("ZoneId")

    def leftovers(self):
        """Everything that still bills, or belongs to a job."""
        self.settle([instance for instance in list(self._workers) if not instance.living])
        with self.lock:
            instances = [f"instance {i.id} ({i.state}, {i.zone})" for i in self.living()]
            return instances + self.other_leftovers()

    @staticmethod
    def of_a_job(tags):
        return any("job" in key.lower() or "controller" in key.lower() for key in tags)

    def problems(self):
        """What should fail a test, whatever else it asserts."""
        hosts = [i.host for i in self.instances.values() if i.host]
        return self.bugs + [f"{h.name}: {line}" for h in hosts for line in h.complaints()]

    def vcpus_in_use(self, type, region, market):
        family = self.types[type].family(market)
        return sum(
            self.types[i.type].vcpus
            for i in self.instances.values()
            if (i.region, i.market, self.types[i.type].family(market)) == (region, market, family)
            and i.state in self.HOLD_QUOTA
        )

    def check_launch(self, type, zone, market, count, max_price=None):
        """Raise the Refusal that such a launch, or start, meets."""
        region = self.region_of(zone)
        if not self.offered(type, zone):
            raise self.error("unsupported")
        wanted = self.vcpus_in_use(type, region, market) + count * self.types[type].vcpus
        if wanted > self.quota(type, region, market):
            raise self.error("spot-quota" if market == "spot" else "quota")
        if max_price is not None and max_price < self.price(type, zone, market):
            raise self.error("price")
        if count > self.stock(type, zone, market):
            raise self.error("capacity")
