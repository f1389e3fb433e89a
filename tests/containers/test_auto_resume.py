"""Auto-resume, with a real framework in a container."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpulaunch.plan.facts import RunPaths
from support import eventually
from testbed.containers import ADDRESS, TORCH

SCRIPT = Path(__file__).parents[1] / "training/auto_resume/trainer_script.py"
VARIABLES = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def story(log):
    return re.findall(r"^(?:batch|step|weights) .*", log, re.M)


@pytest.mark.full
@pytest.mark.long
def test_an_unedited_trainer_goes_on_in_a_new_container(cli, bed, drill, engines, registry):
    registry.push("train:1")
    (host,) = engines.boot(1)
    shutil.copy(SCRIPT, "train.py")
    cli(
        *("run", "--name", "job", "--hosts", bed.hosts_file(), "--launcher", "none", "--detach"),
        *("--container", f"{ADDRESS}/train:1", *TORCH),
        *(f"--env={name}={value}" for name, value in VARIABLES.items()),
        *("--", "train.py", json.dumps({"pause": 8})),
    )
    plain = subprocess.check_output([sys.executable, "train.py", "{}"], env=VARIABLES, text=True)
    eventually(lambda: "step 8" in drill.log(0) or drill.record.is_over, seconds=400)
    conn = drill.conn(0)
    preempt = cli.start("preempt", "job", "--machine", 0, "--yes")
    drill.wait(lambda: conn.agent.file_kinds([RunPaths(conn.facts, 1, 0).stop_file]) != [None])
    conn.agent.write(f"{conn.facts.workdir}/go", b"")
    conn.close()
    cli("attach", "job")

    assert preempt.wait() == 0
    [step] = re.findall(r"auto-resume saved and stopped at step (\d+)", drill.log(0))
    assert f"auto-resume goes on from step {step}" in drill.log(1)
    assert story(drill.log(0) + drill.log(1)) == story(plain)
    assert story(plain)[-1].startswith("weights") and engines.docker(host, "ps -aq") == ""
