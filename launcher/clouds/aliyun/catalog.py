"""What is known of Alibaba Cloud without asking it: instance types for dry runs, and images."""

import re

from ...spec.images import ANY_REGION, ImageEntry
from ..rented.service import InstanceType

TYPES = tuple(
    InstanceType(name, gpu, gpus, gpu_gib * 1024, cpus, memory_gib, fabric)
    for name, gpu, gpus, gpu_gib, cpus, memory_gib, fabric in [
        ("ecs.gn6v-c8g1.2xlarge", "V100", 1, 16, 8, 32, 0),
        ("ecs.gn6v-c8g1.16xlarge", "V100", 8, 16, 64, 256, 0),
        ("ecs.gn6v-c10g1.20xlarge", "V100", 8, 16, 82, 336, 0),
        ("ecs.gn7i-c8g1.2xlarge", "A10", 1, 24, 8, 30, 0),
        ("ecs.gn7i-c32g1.32xlarge", "A10", 4, 24, 128, 752, 0),
        ("ecs.gn7-c13g1.26xlarge", "A100", 8, 40, 104, 756, 0),
        ("ecs.gn7e-c16g1.4xlarge", "A100", 1, 80, 16, 125, 0),
        ("ecs.gn7e-c16g1.32xlarge", "A100", 8, 80, 128, 1000, 0),
        ("ecs.gn8is.2xlarge", "L20", 1, 48, 8, 64, 1),
        ("ecs.gn8is-8x.32xlarge", "L20", 8, 48, 128, 1024, 1),
        ("ecs.gn8v.4xlarge", "H20", 1, 96, 16, 96, 1),
        ("ecs.gn8v-8x.48xlarge", "H20", 8, 96, 192, 1024, 1),
    ]
)

_WITH_DRIVER = {ANY_REGION: "ubuntu_22_04_x64_100G_with_gpu_driver_and_cuda_alibase_*"}
_PLAIN = {ANY_REGION: "ubuntu_22_04_x64_20G_alibase_*"}
_WITH_NEWER_PYTHON = {ANY_REGION: "ubuntu_24_04_x64_20G_alibase_*"}
IMAGES = (
    ImageEntry("gpu", _WITH_DRIVER, user="root", owner="system", lacks_torch=True),
    ImageEntry("ubuntu", _PLAIN, user="root", owner="system", lacks_torch=True),
    ImageEntry("controller", _WITH_NEWER_PYTHON, user="root", owner="system", lacks_torch=True),
)


def family(type_name: str) -> str:
    """Return a type's family, which bare metal shares: gn7e for ecs.ebmgn7e.32xlarge."""
    return re.split(r"[-.]", re.sub(r"^ecs\.(ebm|scc)?", "", type_name))[0]


def gpu_name(type_name: str, listed: str) -> str:
    """Return a GPU's usual name. It may be listed as "NVIDIA A100 80G", or under a code name."""
    name = re.sub(r"(?i)\b(nvidia|tesla)\s+|\s+\d+GB?\s*$", "", listed).strip()
    if not re.fullmatch(r"GPU .*|G\d+\w*", name):
        return name
    return next((kind.gpu for kind in TYPES if family(kind.name) == family(type_name)), name)
