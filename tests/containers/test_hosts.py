"""Runs in containers on the user's own hosts, with real Docker engines and a real registry."""

import json
import re

import pytest

from support import write
from testbed.containers import ADDRESS, LOGIN, TORCH

IMAGE = f"{ADDRESS}/train:1"

TRAIN = """
    import json, os, sys, time
    from pathlib import Path
    import torch, torch.distributed as dist
    import from_setup

    dist.init_process_group("gloo")
    folder = Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"])
    attempt = int(os.environ["GPULAUNCH_ATTEMPT"])
    weight = torch.nn.Parameter(torch.zeros(1))
    step = 0
    if (folder / "state.pt").exists():
        step, weight.data = torch.load(folder / "state.pt")
    print("starts at", step, "with", os.environ["TOKEN"], "as", os.getuid())
    while step < 10:
        weight.grad = None
        ((weight - dist.get_rank() - 1) ** 2).backward()
        dist.all_reduce(weight.grad)
        weight.data -= 0.1 * weight.grad
        step += 1
        if step == 5:
            if dist.get_rank() == 0:
                torch.save((step, weight.data), folder / "state.pt")
            while not attempt:
                time.sleep(0.1)  # Until a machine is lost.
    seen = {"weight": weight.item(), "edition": Path("/etc/edition").read_text()}
    seen["variables"] = [name for name in os.environ if "PASSWORD" in name or name == "OF_IMAGE"]
    Path(os.environ["GPULAUNCH_OUTPUT_DIR"], "result.json").write_text(json.dumps(seen))
    dist.destroy_process_group()
"""


@pytest.mark.long
def test_a_private_image_trains_loses_a_machine_and_leaves_nothing(
    cli, bed, drill, engines, registry, monkeypatch
):
    digest = registry.push("train:1")
    first, second, spare = hosts = engines.boot(3)
    before = [host.files() for host in hosts]
    write("train.py", TRAIN)
    monkeypatch.setenv("TOKEN", "the-token-itself")
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "8")
    packages = "$(python -c 'import site; print(site.getsitepackages()[0])')"
    setup = f"touch {packages}/from_setup.py; mkdir -p made/by; touch made/by/root"
    cli(
        *("run", "--name", "job", "--hosts", bed.hosts_file(), "--machines", 2, "--detach"),
        *("--container", IMAGE, *TORCH, "--secret", "TOKEN", "--setup", setup, "--", "train.py"),
    )
    drill.wait(lambda: drill.record.newest_generation)

    assert "time.sleep(0.1)" in cli("stacks", "job").stdout
    for host in (first, second):
        assert host.root("find /home/ubuntu ! -user ubuntu; find /home -name root").count("\n") == 1
        inspected = engines.docker(host, "inspect $(/usr/local/bin/docker ps -q)")
        everything = inspected + host.root("ps -eww -o args")
        assert "the-token-itself" not in everything and LOGIN[1] not in everything
        assert json.loads(inspected)[0]["Config"]["Image"] == f"{ADDRESS}/train@{digest}"
    engines.docker(
        first, f"run -d --name other --network host --entrypoint sleep {ADDRESS}/train@{digest} 900"
    )
    registry.push("train:1", {"etc/edition": b"pushed since"})
    second.kill()
    cli("attach", "job")

    run = cli.json("status", "job")["run"]
    assert run["attempts"] == 2
    weight = pytest.approx(1.5 * (1 - 0.6**10))
    assert run["result"] == {"weight": weight, "edition": "1", "variables": ["OF_IMAGE"]}
    assert re.search(r"starts at 5 with \*+ as 1000", cli("logs", "job", "--rank", 1).stdout)
    assert engines.docker(first, "ps -a --format {{.Names}}") == "other"
    assert engines.docker(spare, "ps -aq") == ""
    assert spare.root("cat /proc/[0-9]*/environ 2>/dev/null | grep -ac GPULAUNCH_ || true") == "0\n"
    assert [first.files(), spare.files()] == [before[0], before[2]]
