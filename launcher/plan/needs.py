"""What must be on a machine before a run can start, and how to find out."""

import os
from collections.abc import Sequence

from ..errors import UsageError
from ..spec.run import RunSpec
from . import build, python, shell, uv
from .facts import Facts

# What a process holds once it has imported torch; a worker needs more.
_TORCH_PROCESS_BYTES = 180 * 10**6
_ENOUGH_LOCKED_KB = 1 << 20
_TORCH_LAUNCHERS = ("torchrun", "launch", "accelerate", "deepspeed")
_PACKAGES = {"PIL": "pillow"}
_FIND_MODULES = """\
import importlib.util, sys
print("python", sys.executable)
for name in sys.argv[1:]:
    if not importlib.util.find_spec(name):
        print("module", name)
"""


def modules(spec: RunSpec) -> list[str]:
    """Return the Python modules that the run imports."""
    own = ["torch"] if spec.launcher in _TORCH_LAUNCHERS else []
    if spec.launcher in ("accelerate", "deepspeed"):
        own.append(spec.launcher)
    return list(dict.fromkeys([*own, *spec.modules]))


def programs(spec: RunSpec) -> list[str]:
    """Return the programs that the run looks up on PATH."""
    wanted = ["python", spec.command.program[0], *(["mpirun"] if spec.launcher == "mpirun" else [])]
    return [name for name in dict.fromkeys(wanted) if os.sep not in name]


def memory(spec: RunSpec, workers: Sequence[int]) -> int:
    """Return the fewest bytes that the run's processes take, on all machines together."""
    launchers = len(workers) if spec.launcher in _TORCH_LAUNCHERS else 0
    return _TORCH_PROCESS_BYTES * (launchers + sum(workers)) if "torch" in modules(spec) else 0


def probe(spec: RunSpec, machine: Facts, directory: str, machines: int = 1) -> str:
    """Return shell text that prints a line for each thing that is missing, for `check_report`."""
    search_paths = {name: spec.env[name] for name in ("PATH", "PYTHONPATH") if name in spec.env}
    lines = [
        f"cd {shell.quote(directory)}",
        *build.activation(spec, machine),
        *shell.exports(shell.user_variables(search_paths)),
    ]
    if data := build.data_folder(spec, machine):
        lines.append(f"test -e {shell.quote(data)} || echo data {shell.quote(data)}")
    lines.append('[ -z "$(ls /sys/class/infiniband 2>/dev/null)" ] || echo locked "$(ulimit -l)"')
    lines += uv.for_probe(spec, machine)
    logs_in = spec.container and spec.launcher == "mpirun" and machines > 1
    for name in map(shell.quote, [*programs(spec), *(["ssh"] if logs_in else [])]):
        lines.append(f'test -x "$(type -P {name})" || echo program {name}')
    if spec.command.script and spec.command.script not in programs(spec):
        script = shell.quote(spec.command.script)
        lines.append(f"test -e {script} || echo file {script}")
    if modules(spec):
        lines.append(shell.join([*python.code(_FIND_MODULES), *modules(spec)]))
    if spec.container:
        lines.insert(0, f"echo container {shell.quote(spec.container)}")
    return build.contained(spec, machine, "\n".join(lines))


def check_report(report: str) -> str | None:
    """Raise for what is missing. Returns a warning, if one is due."""
    found: dict[str, list[str]] = {}
    for line in report.splitlines():
        kind, _, name = line.partition(" ")
        found.setdefault(kind, []).append(name)
    lacking = [*found.get("program", ()), *(() if "uv" in found else found.get("module", ()))]
    if "container" in found and lacking:
        raise UsageError(
            f"the image {found['container'][0]} lacks {', '.join(lacking)}",
            "Install that with --setup, or choose another --container.",
        )
    if "program" in found:
        raise missing_programs(found["program"])
    if "data" in found:
        raise UsageError(f"--data: there is no {found['data'][0]}")
    if "file" in found:
        raise UsageError(
            f"there is no {found['file'][0]} in the working folder", "Sync or upload it first."
        )
    if "module" in found and "uv" in found:
        raise UsageError(
            f"uv's environment lacks {', '.join(found['module'])}",
            f"Run: uv add {' '.join(found['module'])}",
            "Or pass --launcher none, to run the command once on each machine.",
        )
    if "module" in found:
        raise missing_modules(found["python"][0], found["module"])
    locked = found.get("locked", ["unlimited"])[0]
    if locked.isdigit() and int(locked) < _ENOUGH_LOCKED_KB:
        return (
            f"`ulimit -l` is only {locked} kB, so NCCL may fail on EFA or InfiniBand. "
            "Set memlock to unlimited in /etc/security/limits.conf there."
        )
    return None


def missing_programs(missing: Sequence[str]) -> UsageError:
    return UsageError(
        f"there is no program called {' or '.join(missing)} on PATH",
        "Install Open MPI, or choose another --launcher." if "mpirun" in missing else "",
    )


def missing_modules(interpreter: str, missing: Sequence[str]) -> UsageError:
    packages = [_PACKAGES.get(name, name) for name in missing]
    if "torch" in missing:
        packages = ["torch", "numpy", "pillow", "tensorboard"]
        packages += [name for name in missing if name in _TORCH_LAUNCHERS]
    return UsageError(
        f"the machines' Python, {interpreter}, lacks {', '.join(missing)}",
        f"Install with: {shell.join([interpreter, '-m', 'pip', 'install', *packages])}",
        "Or choose another environment with --conda-env or --venv.",
    )
