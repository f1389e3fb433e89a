"""What the simulated clouds share: hosts, user data, metadata, life cycle and faults.

They follow the vendors' documents, and refuse what the real clouds would. Real boto3 talks HTTP to
a stateful layer over moto; Alibaba's SDK talks to a service that checks signatures and parameter
names. Starting an instance boots a test host behind NAT and a firewall, with its own metadata
service. Stand-ins there apply the user data and run its services; cloud-init's own validator checks
its form.

There is no GPU, EFA device or real image, and the prices are made up. So the fixtures allow missing
GPUs, and a test of GPUs installs a stand-in driver (`gpus.py`).
"""

from .base import SimulatedCloud
from .catalog import InstanceType
from .fleet import Instance
from .host import LAPTOP, CloudHost, Rule, why_no_cloud
from .image import Image
from .service import Call, Refusal
from .userdata import schema_errors

__all__ = [
    "LAPTOP",
    "Call",
    "CloudHost",
    "Image",
    "Instance",
    "InstanceType",
    "Refusal",
    "Rule",
    "SimulatedCloud",
    "schema_errors",
    "why_no_cloud",
]
