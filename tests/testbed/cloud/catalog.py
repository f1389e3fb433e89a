"""What a simulated cloud sells, where, and for how much. All prices are made up."""

from dataclasses import dataclass, field


@dataclass
class InstanceType:
    name: str
    gpus: int
    gpu: str
    vcpus: int
    price: float  # On demand, an hour, in the first region.
    quota: str = "gpu"  # Types with the same word share a quota.
    facts: dict = field(default_factory=dict, repr=False)  # Whatever else the API says of it.
    spot_quota: str = ""  # If another word holds for spot machines.

    def family(self, market):
        return (market == "spot" and self.spot_quota) or self.quota


class Catalog:
    """Wherever a method takes region, zone, type and market, one that is left out means all.

    Until a test says otherwise, each region is dearer than the one before, spot is about 40% of
    on-demand and dearer in each zone than in the one before, and nothing runs out.
    """

    def __init__(self, regions, types):
        self.regions = regions  # The zones of each.
        self.types = {kind.name: kind for kind in types}
        self._prices, self._stock, self._quotas, self._offered = [], [], [], []

    @property
    def region(self):
        return next(iter(self.regions))

    @property
    def zones(self):
        """Of the first region."""
        return self.regions[self.region]

    def region_of(self, zone):
        return next(region for region, zones in self.regions.items() if zone in zones)

    def price(self, type, zone, market):
        region = self.region_of(zone)
        usual = self.types[type].price * (1 + 0.1 * list(self.regions).index(region))
        if market == "spot":
            usual *= 0.4 + 0.01 * self.regions[region].index(zone)
        return self._latest(self._prices, round(usual, 3), type, zone, market)

    def offered(self, type, zone):
        return type in self.types and self._latest(self._offered, True, type, zone, None)

    def stock(self, type, zone, market):
        """The most that one request can get."""
        return self._latest(self._stock, 10**6, type, zone, market)

    def quota(self, type, region, market):
        """In vCPUs."""
        return self._latest(self._quotas, 10**5, type, self.regions[region][0], market)

    def set_price(self, price, **where):
        self._prices.append((_checked(where), price))

    def withdraw(self, **where):
        """The type is not sold there at all."""
        self._offered.append((_checked(where), False))

    def no_capacity(self, left=0, **where):
        self._stock.append((_checked(where), left))

    def restore_capacity(self, **where):
        self.no_capacity(10**6, **where)

    def set_quota(self, vcpus, region=None, type=None, market=None):
        """With `type`, for all types that share its quota."""
        for each in [market] if market else ["spot", "on-demand"]:
            family = type and self.types[type].family(each)
            self._quotas.append(({"region": region, "family": family, "market": each}, vcpus))

    def _latest(self, rules, usual, type, zone, market):
        here = {"region": self.region_of(zone), "zone": zone, "type": type, "market": market}
        here["family"] = self.types[type].family(market)
        for where, value in reversed(rules):
            if all(wanted in (None, here[key]) for key, wanted in where.items()):
                return value
        return usual


def _checked(where):
    assert where.keys() <= {"region", "zone", "type", "market"}, where
    assert where.get("market") in (None, "spot", "on-demand"), where
    return where
