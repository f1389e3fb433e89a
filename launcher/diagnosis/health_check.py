"""The health check: asking the machines for what `checks` judges."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from ..cluster import commands
from ..cluster.connection import Connection, new_name
from ..common.probe import NVIDIA_SMI_SECONDS
from ..common.protocol.commands import Script
from ..errors import GpulaunchError
from ..parallel import on_all
from ..plan import python, shell
from ..plan.facts import Facts
from ..timeouts import silence_seconds
from . import checks
from .checks import FAILED, Finding, HealthReport

# Returns the shell text that runs a script in the environment to be checked.
Enter = Callable[[Facts, str], str]

_GPU_SECONDS = 5
_SOFTWARE_SECONDS = 90  # A new cloud disk loads each block when it is first read.
_ALL_PAIRS = 64  # With more machines, each tries machine 0 and its neighbour, as in a quick check.
# Importing torch would take seconds.
_VERSIONS = """\
import importlib.util, os, runpy
spec = importlib.util.find_spec("torch")
found = runpy.run_path(os.path.dirname(spec.origin) + "/version.py") if spec else {}
print("gpulaunch torch", found.get("__version__", ""))
print("gpulaunch cuda", found.get("cuda") or "")
"""


def examine(
    conns: Sequence[Connection],
    enter: Enter,
    is_quick: bool,
    session: int = 0,
) -> list[Finding]:
    """Check the machines' health."""
    answers = dict(zip((conn.index for conn in conns), on_all(conns, _listen), strict=True))
    ports = {index: port for index, port in answers.items() if isinstance(port, int)}
    living = [conn for conn in conns if conn.index in ports]
    lost = [answer for answer in answers.values() if isinstance(answer, Finding)]
    timeout = min(NVIDIA_SMI_SECONDS, silence_seconds())

    def report(conn: Connection) -> HealthReport:
        others = [other for other in living if other is not conn]
        if others and (is_quick or len(living) > _ALL_PAIRS):
            near = (living[0], living[(living.index(conn) + 1) % len(living)])
            others = [other for other in others if other in near]
        addresses = [(other.facts.address, ports[other.index]) for other in others]
        gpus = _expected_gpus(conn, conns)
        with ThreadPoolExecutor() as pool:
            software = pool.submit(_software, conn, enter, session)
            probes = pool.submit(conn.agent.probe_ports, addresses, min(10, timeout))
            health = conn.agent.health(gpus > 0, timeout, conn.cloud.capabilities.may_sudo)
        unreached = {o.index: why for o, why in zip(others, probes.result(), strict=True) if why}
        return HealthReport(conn.facts, health, gpus, software.result(), unreached)

    return lost + checks.findings(on_all(living, report))


def run_bounded(conn: Connection, text: str, seconds: float, session: int = 0) -> str:
    """Return what a script prints until it ends, or until it is stopped after `seconds`."""
    name, output = new_name(), bytearray()
    script = Script(text=text, session=session, sweep=True, tied=True)
    if not commands.follow_for(conn, name, output.extend, None, seconds, script):
        conn.agent.stop(name)
        output += f"\nit did not end within {seconds:g} s".encode()
    return output.decode(errors="replace")


def _expected_gpus(conn: Connection, conns: Sequence[Connection]) -> int:
    """A rented machine may have been short of one from the start."""
    if not conn.cloud.capabilities.provisions:
        return conn.facts.gpus
    kind = conn.machine.instance_type
    return max(other.facts.gpus for other in conns if other.machine.instance_type == kind)


def _listen(conn: Connection) -> int | Finding:
    try:
        return conn.agent.listen_for_probes(conn.facts.address)
    except (GpulaunchError, OSError) as error:
        return Finding("connection", FAILED, str(error), (conn.index,))


def _software(conn: Connection, enter: Enter, session: int) -> dict[str, str]:
    lines = ['echo gpulaunch locked "$(ulimit -l)"', shell.join(python.code(_VERSIONS))]
    found: dict[str, str] = {}
    for line in run_bounded(
        conn, enter(conn.facts, "\n".join(lines)), _SOFTWARE_SECONDS, session
    ).splitlines():
        with suppress(ValueError):
            mark, key, value = line.split(" ", 2)
            if mark == "gpulaunch":
                found[key] = value
    return found


def gpu_use(conn: Connection) -> list[float] | None:
    """Return the mean percentage of time in use, and the bytes of memory in use and in all."""
    with suppress(GpulaunchError, OSError, ValueError):
        if conn.facts.gpus and conn.is_connected:
            text = conn.channel.agent.gpu_use(_GPU_SECONDS)["text"]
            if rows := checks.own_gpus(conn.facts, text):
                busy, used, total = (sum(float(row[n]) for row in rows) for n in (2, 3, 4))
                return [busy / len(rows), used * 2**20, total * 2**20]
    return None
