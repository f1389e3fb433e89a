"""The mirrors from which a rented machine's pip and conda download."""

from .ledger import MachineTemplate
from .service import Service

# Only Alibaba's own machines reach this one, over its internal network, and it has no TLS.
_MAINLAND_PIP = "http://mirrors.cloud.aliyuncs.com/pypi/simple/"
_MAINLAND_CONDA = "https://mirrors.tuna.tsinghua.edu.cn/anaconda/cloud"


def variables(service: Service, region: str, template: MachineTemplate) -> dict[str, str]:
    """Return the variables that name the user's mirrors, or else those near the region."""
    pip, conda = template.rental.pip_mirror, template.rental.conda_mirror
    is_mainland = service.name == "aliyun" and region.startswith("cn-") and region != "cn-hongkong"
    # The user's own image may name a private index, which a variable would overrule.
    if is_mainland and template.image_name in (image.name for image in service.images):
        pip, conda = pip or _MAINLAND_PIP, conda or _MAINLAND_CONDA
    found = {"PIP_INDEX_URL": pip, "CONDA_CHANNEL_ALIAS": conda, "MAMBA_CHANNEL_ALIAS": conda}
    if pip.startswith("http://"):
        found["PIP_TRUSTED_HOST"] = pip.split("/")[2].rpartition("@")[2]
    return {name: value for name, value in found.items() if value}
