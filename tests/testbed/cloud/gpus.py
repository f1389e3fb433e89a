"""Stand-ins for NVIDIA's driver on a cloud's machines: nvidia-smi, and a real libcuda.so.1.

They say which GPUs there are and whether CUDA starts, and compute nothing. The machines have none
until a test calls `install`, so the clouds' fixtures allow runs without GPUs.
"""

import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from support import require

ALLOW = "GPULAUNCH_ALLOW_MISSING_GPUS"
NOT_READY_FILE = "/etc/cuda-not-ready"

_LIBRARY = """
#include <stdio.h>
#include <unistd.h>
static int number_in(const char *path) {
    FILE *file = fopen(path, "r");
    int number;
    return file && fscanf(file, "%d", &number) == 1 ? number : 0;
}
int cuInit(unsigned flags) { return number_in(NOT_READY_FILE); }
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuGetErrorName(int code, const char **name) {
    *name = code == 802 ? "CUDA_ERROR_SYSTEM_NOT_READY" : "CUDA_ERROR_UNKNOWN";
    return 0;
}
int cuDeviceGetCount(int *count) { *count = number_in("/etc/cuda-devices"); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "NVIDIA A100-SXM4-40GB%s", access("/etc/mig", F_OK) ? "" : " MIG 1g.5gb");
    return 0;
}
"""
_SMI = """#!/bin/sh
for n in $(seq 0 {last}); do case $1 in
    --list-gpus) echo "GPU $n: NVIDIA {name} (UUID: GPU-$n)" ;;
    --query-compute-apps*) ;;
    *utilization*) echo "$n, GPU-$n, 0, 0, 24000" ;;
    *) echo "$n, GPU-$n, NVIDIA {name}, 570.1, 0" ;;
esac; done
"""


@dataclass(frozen=True)
class Driver:
    """How one machine's driver behaves. nvidia-smi looks healthy whatever CUDA says."""

    is_ready: bool = True  # If not, cuInit gives `error` until NOT_READY_FILE is removed.
    error: int = 802
    has_mig: bool = False  # CUDA then shows a process one slice of one GPU.
    broken: int = 0  # GPUs that CUDA does not find.

    def files(self, kind):
        """Return the files for a machine of this type, by their paths below /."""
        return {
            "usr/bin/nvidia-smi": _SMI.format(last=kind.gpus - 1, name=kind.gpu).encode(),
            f"usr/lib/{sysconfig.get_config_var('MULTIARCH')}/libcuda.so.1": _library(),
            "etc/cuda-devices": b"%d" % (1 if self.has_mig else kind.gpus - self.broken),
            **({"etc/mig": b""} if self.has_mig else {}),
            **({} if self.is_ready else {NOT_READY_FILE[1:]: b"%d" % self.error}),
        }


def install(cloud, monkeypatch, *first):
    """Give later machines the GPUs that they are billed for. The `first` get these Drivers."""
    _library()
    drivers = iter(first)
    cloud.driver_files = lambda kind: next(drivers, Driver()).files(kind) if kind.gpus else {}
    monkeypatch.delenv(ALLOW)


@cache
def _library():
    require(shutil.which("cc"), "needs a C compiler")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "libcuda.so.1")
        options = ["-shared", "-fPIC", f'-DNOT_READY_FILE="{NOT_READY_FILE}"', "-o", path]
        subprocess.run(["cc", *options, "-xc", "-"], input=_LIBRARY, text=True, check=True)
        return path.read_bytes()
