"""The start of a run in a container whose image is present, beside `docker run` with torchrun.

It is timed on one test host, from the command to the script's first line. A container adds a
question to the registry, and one `docker exec` each for the checks and the workers. A new container
takes one more, which adds the login user.
"""

import os
import subprocess
import sys
import time
from pathlib import Path
from statistics import median

from measuring import missed, report, scratch, together

from gpulaunch.common.containers import PASSWORD_VARIABLE, USER_VARIABLE
from testbed import Bed, why_not
from testbed.containers import ADDRESS, LOGIN, TORCH, Engines, Registry, control_group

ROUNDS = 7
IMAGE = f"{ADDRESS}/train:1"
SCRIPT = "import time; print('started', time.time())"


def start_seconds(command: list[object]) -> float:
    """From the command's start to the script's first line. Test hosts share this clock."""
    began = time.time()
    output = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    return float(output.stdout.split("started ")[1].split()[0]) - began


def measure(bed: Bed, engines: Engines, registry: Registry) -> None:
    digest = registry.push("train:1")
    (host,) = engines.boot(1)
    Path("train.py").write_text(SCRIPT)
    host.write("train.py", SCRIPT)
    ours = ["gpulaunch", "run", "--hosts", bed.hosts_file(), "--container", IMAGE, *TORCH]
    ours += ["--", "train.py"]
    docker = (
        "docker run --rm --network host --ipc host --user 1000 -v $HOME:/work -w /work "
        f"-v {TORCH[1]} --entrypoint python3 {ADDRESS}/train@{digest} "
        "-m torch.distributed.run --master-addr 127.0.0.1 train.py"
    )
    by_hand = ["ssh", "-oStrictHostKeyChecking=accept-new", host.name, docker]

    def line(what: str) -> None:
        # The first round pulls the image, and is not counted.
        times = [[start_seconds(ours), start_seconds(by_hand)] for _ in range(ROUNDS + 1)]
        own, theirs = map(median, zip(*times[1:], strict=True))
        figures = f"{own:.2f} s; ssh, docker run, torchrun {theirs:.2f} s; {own - theirs:+.2f} s"
        report(what, figures, "at most +1 s", own - theirs <= 1)

    line("a new job and container")
    together(["gpulaunch", "up", "train", *ours[2:-2]])
    line("in the container of `up`")
    together(["gpulaunch", "down", "train"])


def main() -> int:
    tools = Path(sys.prefix, "tools/containers")
    if problem := why_not() or (not tools.exists() and "Docker could not be unpacked"):
        raise SystemExit(problem)
    with control_group() as group, scratch() as folder, Bed(folder / "bed") as bed:
        engines = Engines(bed, tools, group)
        with Registry(bed, tools) as registry:
            os.environ["PATH"] = f"{bed.bin}:{os.environ['PATH']}"
            os.environ["REQUESTS_CA_BUNDLE"] = str(registry.certificate)
            os.environ[USER_VARIABLE], os.environ[PASSWORD_VARIABLE] = LOGIN
            measure(bed, engines, registry)
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main())
