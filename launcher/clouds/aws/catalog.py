"""What is known of EC2 without asking it. Types are as DescribeInstanceTypes gave them in 2026."""

from ...spec.images import ANY_REGION, ImageEntry
from ..rented.service import InstanceType

# Name, GPU, GPUs, MiB of each, vCPUs, GiB of memory, EFA interfaces, network cards, GB of NVMe.
TYPES = tuple(
    InstanceType(*row[:-1], local_bytes=row[-1] * 10**9)
    for row in (
        ("g4dn.xlarge", "T4", 1, 16384, 4, 16, 0, 1, 125),
        ("g4dn.12xlarge", "T4", 4, 16384, 48, 192, 1, 1, 900),
        ("g5.xlarge", "A10G", 1, 22888, 4, 16, 0, 1, 250),
        ("g5.12xlarge", "A10G", 4, 22888, 48, 192, 1, 1, 3800),
        ("g5.48xlarge", "A10G", 8, 22888, 192, 768, 1, 1, 7600),
        ("g6.xlarge", "L4", 1, 22888, 4, 16, 0, 1, 250),
        ("g6.12xlarge", "L4", 4, 22888, 48, 192, 1, 1, 3760),
        ("g6.48xlarge", "L4", 8, 22888, 192, 768, 1, 1, 7520),
        ("g6e.xlarge", "L40S", 1, 45776, 4, 32, 0, 1, 250),
        ("g6e.12xlarge", "L40S", 4, 45776, 48, 384, 1, 1, 3800),
        ("g6e.24xlarge", "L40S", 4, 45776, 96, 768, 2, 2, 3800),
        ("g6e.48xlarge", "L40S", 8, 45776, 192, 1536, 4, 4, 7600),
        ("g7e.48xlarge", "RTX PRO Server 6000", 8, 98304, 192, 2048, 4, 4, 15200),
        ("p3dn.24xlarge", "V100", 8, 32768, 96, 768, 1, 1, 1800),
        ("p4d.24xlarge", "A100", 8, 40960, 96, 1152, 4, 4, 8000),
        ("p4de.24xlarge", "A100", 8, 81920, 96, 1152, 4, 4, 8000),
        ("p5.4xlarge", "H100", 1, 81920, 16, 256, 1, 1, 3800),
        ("p5.48xlarge", "H100", 8, 81920, 192, 2048, 32, 32, 30400),
        ("p5e.48xlarge", "H200", 8, 144384, 192, 2048, 32, 32, 30400),
        ("p5en.48xlarge", "H200", 8, 144384, 192, 2048, 16, 16, 30400),
        ("p6-b200.48xlarge", "B200", 8, 183359, 192, 2048, 8, 8, 30400),
        ("p6-b300.48xlarge", "B300", 8, 275040, 192, 4096, 16, 17, 30400),
    )
)

RETIRED = {
    "p3.2xlarge": "g5.xlarge",
    "p3.8xlarge": "g5.12xlarge",
    "p3.16xlarge": "p4d.24xlarge",
    "p2.xlarge": "g4dn.xlarge",
    "p2.": "g5.48xlarge",
    **dict.fromkeys(("g2.", "g3.", "g3s."), "g4dn.xlarge"),
}

# AWS keeps each parameter at the newest build for its version of torch.
_DLAMI = "/aws/service/deeplearning/ami/{}/{}/latest/ami-id"
_UBUNTU = "/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id"
# The families in the release notes of the PyTorch image, which is built on the base one.
_SUPPORTED = ("g4dn", "g5", "g6", "gr6", "g6e", "p4d", "p4de", "p5", "p5e", "p5en", "p6-b200")
IMAGES = (
    ImageEntry(
        "pytorch",
        {ANY_REGION: _DLAMI.format("x86_64", "oss-nvidia-driver-gpu-pytorch-2.12-ubuntu-24.04")},
        user="ubuntu",
        activate="source /opt/pytorch/bin/activate",
        families=_SUPPORTED,
    ),
    ImageEntry(
        "base",
        {ANY_REGION: _DLAMI.format("x86_64", "base-oss-nvidia-driver-gpu-ubuntu-24.04")},
        user="ubuntu",
        lacks_torch=True,
        families=_SUPPORTED,
    ),
    ImageEntry(
        "base-arm64",
        {ANY_REGION: _DLAMI.format("arm64", "base-oss-nvidia-driver-gpu-ubuntu-24.04")},
        user="ubuntu",
        lacks_torch=True,
        families=("g5g", "p6e-gb200"),
    ),
    ImageEntry("controller", {ANY_REGION: _UBUNTU}, user="ubuntu", lacks_torch=True),
)
