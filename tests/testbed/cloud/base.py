"""The controls that are the same for every simulated cloud, so that one test drives them all."""

from typing import ClassVar

from .catalog import Catalog
from .fleet import Fleet
from .service import Service


class SimulatedCloud(Service, Catalog, Fleet):
    """Make it in the thread that opened the bed: its API then listens on the laptop's loopback."""

    name: ClassVar[str]
    small: ClassVar[str]  # A type with one GPU.
    large: ClassVar[str]  # A type with eight.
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
        return any("job" in key.lower() for key in tags)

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
