"""Asks NVIDIA's driver whether CUDA starts, which nvidia-smi cannot tell. It needs no torch."""

from __future__ import annotations

import json
import sys

from ...common.protocol.host import CudaStatus
from ..paths import AgentPaths
from .health import bounded_output

_MARK = "gpulaunch cuda "
# A process of its own, since cuInit may hang, and repeats its first answer for a process's life.
_PROGRAM = f"""
import ctypes, json, os
os.environ.pop("CUDA_VISIBLE_DEVICES", None)
devices, version, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_char_p()
device, model, has_mig = ctypes.c_int(), ctypes.create_string_buffer(256), False
try:
    cuda = ctypes.CDLL("libcuda.so.1")
except OSError as error:
    code, text = None, str(error)
else:
    cuda.cuDriverGetVersion(ctypes.byref(version))
    code, text = cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(devices)), ""
    if code:
        cuda.cuGetErrorName(code, ctypes.byref(name))
        text = "%s (%d)" % ((name.value or b"error").decode(), code)
    for ordinal in range(devices.value):
        cuda.cuDeviceGet(ctypes.byref(device), ordinal)
        cuda.cuDeviceGetName(model, len(model), device)
        has_mig |= b" MIG " in model.value
status = dict(code=code, error=text, devices=devices.value, version=version.value, has_mig=has_mig)
print({_MARK!r} + json.dumps(status))
"""

_working: list[CudaStatus] = []  # With many GPUs, cuInit takes seconds, so it is asked once.


def cuda_status(agent_dir: AgentPaths, seconds: float) -> CudaStatus:
    if _working:
        return _working[0]
    code, text = bounded_output([sys.executable, "-I", "-S", "-c", _PROGRAM], seconds)
    if _MARK not in text:
        how = f"ended with status {code}: {text.strip()[-200:]}"
        error = "cuInit does not return" if code is None else f"the check {how}"
        return {"code": None, "error": error, "devices": 0, "version": 0, "has_mig": False}
    status: CudaStatus = json.loads(text.partition(_MARK)[2].splitlines()[0])
    if not status["error"]:
        _working.append(status)
    return status
