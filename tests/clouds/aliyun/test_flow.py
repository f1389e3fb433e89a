"""Whole jobs on hosts that boot: what users of Alibaba's own launcher do, and ImageNet."""

import http.server
import json
import shutil
import sys
import sysconfig
import threading
import zipfile
from functools import partial
from pathlib import Path

import pytest

import gpulaunch
from support import require, tool, write
from testbed.aliyun.catalog import GPU_IMAGE
from testbed.cloud import LAPTOP

URL = f"http://{LAPTOP}:8000"


@pytest.fixture
def site(aliyun, tmp_path):
    """A web server that the machines reach. The default image lets them see our packages."""
    aliyun.torch_images.add(GPU_IMAGE)
    (root := tmp_path / "site").mkdir()
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer((LAPTOP, 8000), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield root
        server.shutdown()


def test_train_with_mpirun_stop_start_and_release(cli, aliyun, site, mpirun, record_property):
    shutil.copytree(Path(__file__).with_name("flow"), ".", dirs_exist_ok=True)
    write(site / "data/point-0", "-1 -1")  # On y = 3x + 2.
    write(site / "data/point-1", "1 5")
    shutil.make_archive(site / "data", "gztar", site, "data")
    environment = "/root/.conda/envs/torch_2_py311"
    install = f"""
        echo installed >> /root/installs
        ln -s {tool("conda")} /root/miniforge3
        mkdir -p {environment}/bin {environment}/conda-meta
        touch {environment}/conda-meta/history
        printf '#!/bin/sh\\nexec {sys.executable} "$@"\\n' > {environment}/bin/python
        chmod +x {environment}/bin/python
    """
    aliyun.programs["nvidia-smi"] = "#!/bin/sh\necho 'GPU 0: Tesla V100'\n"
    charged_at_start = []
    aliyun.before_call.append(
        lambda call: call.action == "StartInstances" and charged_at_start.append(aliyun.billing())
    )

    lines = cli("python", "--yes", "launch.py", f"{URL}/data.tar.gz", install).stdout.splitlines()

    assert [line for line in lines if line.startswith(("prediction:", "files:"))] == [
        "prediction: 32.0",
        "files: rank-0 installed point-0 point-1",
        "files: rank-1 installed point-0 point-1",
    ]
    assert [(i.market, i.host.boots) for i in aliyun.instances.values()] == [("spot", 2)] * 2
    assert charged_at_start == [[]]
    assert aliyun.leftovers() == []
    phases = [line.removeprefix("phase: ") for line in lines if line.startswith("phase: ")]
    assert len(phases) == 9
    for line in phases:
        record_property("timed", line)


def add_wheel(index, name, files):
    """A package that stands in for gigabytes."""
    (index / name).mkdir(parents=True)
    info = f"{name}-2.4.dist-info"
    with zipfile.ZipFile(index / name / f"{name}-2.4-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 2.4\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        wheel.writestr(f"{info}/RECORD", "")
        for path, text in files.items():
            wheel.writestr(path, text)


@pytest.mark.full
def test_imagenet_gets_torch_from_the_mirror_and_leaves_nothing(cli, aliyun, site, home):
    add_wheel(site / "simple", "torch", {"torch.pth": sysconfig.get_path("purelib")})
    for name in ("numpy", "pillow", "tensorboard"):
        add_wheel(site / "simple", name, {})
    write(home / "config.yaml", f"aliyun:\n  pip_mirror: {URL}/simple\n")
    options = ("--cloud", "aliyun", "--schedule", "sample", "--epochs", 1, "--yes")
    run = cli.json("imagenet", *options)
    assert run["state"] == "succeeded" and run["result"]["epochs"] == 1
    assert [(i.type, i.market) for i in aliyun.instances.values()] == [(aliyun.large, "spot")]
    assert aliyun.leftovers() == []


def test_the_machines_ask_the_mirrors(aliyun, site):
    require(shutil.which("micromamba"), "needs micromamba")
    shutil.copy(shutil.which("micromamba"), site)
    package = {"name": "mirrored", "version": "7", "build": "0", "build_number": 0, "depends": []}
    listing = json.dumps({"packages": {"mirrored-7-0.tar.bz2": package}})
    write(site / "conda/conda-forge/noarch/repodata.json", listing)
    pip = f"http://user:word@{LAPTOP}:8000/simple"
    task = gpulaunch.make_task("job", cloud="aliyun", conda_mirror=f"{URL}/conda", pip_mirror=pip)
    task.upload(site / "micromamba")
    plan = task.run("./micromamba create --dry-run --json -n new -c conda-forge mirrored")
    assert f"{URL}/conda/conda-forge/noarch/mirrored-7-0.tar.bz2" in plan
    assert task.run("echo $CONDA_CHANNEL_ALIAS $PIP_TRUSTED_HOST") == f"{URL}/conda {LAPTOP}:8000\n"
