"""Whole launch scripts in each dialect, with real conda, torch, sshd and Open MPI."""

import json
import shutil
import sys
from pathlib import Path

import pytest

import gpulaunch
from support import tool


@pytest.fixture(autouse=True)
def scripts(project):
    shutil.copytree(Path(__file__).with_name("scripts"), project, dirs_exist_ok=True)


def conda_with(bed, name):
    """A --setup that installs conda, on no PATH, with an environment whose Python has torch."""
    bed.shown.append(str(tool("conda").resolve()))  # It may be a link that leads out of .venv.
    # conda's programs name the folder in which it was installed, which a copied .venv is not.
    origin = Path((tool("conda") / "bin/conda").read_text().split()[0][2:]).parents[1]
    return f"""
        [ -e {origin} ] || sudo sh -c 'mkdir -p {origin.parent}; ln -s {tool("conda")} {origin}'
        ln -s {tool("conda")} ~/miniforge3
        mkdir -p ~/.conda/envs/{name}/{{bin,conda-meta}} && cd ~/.conda/envs/{name}
        touch conda-meta/history
        printf '#!/bin/sh\\nexec {sys.executable} "$@"\\n' > bin/python && chmod +x bin/python
    """


def test_torch_distributed_launch_on_each_task(cli, bed):
    setup = conda_with(bed, "pytorch_p36")
    bed.boot(2)
    options = ("--hosts", bed.hosts_file(), "--setup", setup)
    done = cli("python", *options, "--region", "us-west-2", "launch_per_task.py", "--num_tasks=2")
    job = gpulaunch.get_job("tiny")
    job.join()
    assert job.read(f"{done.stdout.split()[-1]}/result") == [
        f"rank {rank} sum 3 in pytorch_p36 at project on h{rank + 1}\n" for rank in (0, 1)
    ]


def test_imagenet18s_efa_flow_on_aws(cli, bed, aws, mpirun):
    aws.programs["nvidia-smi"] = "#!/bin/sh\nprintf 'GPU %s\\n' 0 1 2 3"
    setup = conda_with(bed, "pytorch_p36") + (
        "sudo mkdir -p /opt/amazon/efa/bin\nsudo ln -s /usr/bin/{mpirun,orted} /opt/amazon/efa/bin"
    )
    options = ("--instance-type", "g6.12xlarge", "--image", "pytorch", "--setup", setup, "--yes")
    arguments = ("launch_efa.py", "--machines", 2, "--nproc_per_node", 1, "--spot")
    env = {"WANDB_API_KEY": "0123456789abcdef", "NCLUSTER_ZONE": "us-east-1b", "USER": "ann"}
    for more, logdir in [((), "imagenet-2"), (("--skip_setup",), "imagenet-2.01")]:
        done = cli("python", *options, *arguments, *more, env=env)
        assert done.stdout.endswith(f"Logging to /ncluster/runs/{logdir}\n")
        assert env["WANDB_API_KEY"] not in done.stdout + done.stderr
        assert "it is not shared" in done.stderr and "still running, and billing" in done.stderr
        job = gpulaunch.get_job("imagenet")
        job.tasks[0].join()
        assert job.read(f"/ncluster/runs/{logdir}/provider") == ["efa\n"] * 2
        assert job.read(f"/ncluster/runs/{logdir}/result") == [
            f"rank {task.index} sum 3 in pytorch_p36 at ubuntu on ip-{task.ip.replace('.', '-')}\n"
            for task in job.tasks
        ]
    assert job.run("stat -c %U /run/backlog") == ["root\n"] * 2
    assert json.loads(job.tasks[1].read("ncluster_config_dict")) == {
        "account": "123456789012",
        "alias": "research",
        "region": "us-east-1",
        "zone": "us-east-1b",
        "instance": next(i.id for i in aws.living() if i.private_ip == job.tasks[0].ip),
        "name": "0.imagenet",
        "launcher": "ann",
    }
    [request] = [call.params for call in aws.called("RunInstances")]
    disk = request["BlockDeviceMappings"][0]["Ebs"]
    assert request["NetworkInterfaces"][0]["InterfaceType"] == "efa"
    assert disk["VolumeSize"] == 500 and disk["Iops"] > 3000
    assert {(i.zone, i.market) for i in aws.living()} == {("us-east-1b", "spot")}


def test_imagenet18s_flow_is_listed_with_no_credentials(cli, home):
    env = {"WANDB_API_KEY": "0123456789abcdef", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    text = cli("python", "--dry-run", "launch_efa.py", "--machines", 16, env=env).stdout
    assert "# RunInstances" in text and "InstanceType: p3dn.24xlarge" in text and '"efa"' in text
    assert text.count("rsync . to .") == 16 and text.count("run (not waited for): /opt/amazon") == 1
    assert "<address_15> slots=8" in text and "-x WANDB_API_KEY=<WANDB_API_KEY>" in text
    assert not home.exists()


def test_alibabas_flow(cli, bed, aliyun, mpirun):
    aliyun.add_image("aiacc-dlimg-centos7:1.3.0.post3", "cn-hangzhou", pytorch=True)
    aliyun.programs["nvidia-smi"] = "#!/bin/sh\necho GPU 0"
    env = {"ALIYUN_DEFAULT_ZONE": "cn-hangzhou-k", "FASTGPU_SKIP_COST_CONFORM": "1"}
    setup = conda_with(bed, "torch_1.3_cu10.0_py36")
    done = cli("python", "--setup", setup, "launch_alibaba.py", env=env)
    assert "not shared" not in done.stderr and "are stopped; their disks" in done.stderr
    assert "CUDA" not in done.stderr  # It never starts here, and missing GPUs are allowed.
    assert {(i.state, i.zone) for i in aliyun.living()} == {("stopped", "cn-hangzhou-k")}
    lines = cli("python", "launch_alibaba.py", "--again", env=env).stdout.splitlines()
    assert [line.partition(" on ")[0] for line in lines] == [
        f"rank {rank} sum 3 in torch_1.3_cu10.0_py36 at demo" for rank in (0, 1)
    ]
    assert len({line.split()[-1] for line in lines}) == 2 and not aliyun.leftovers()
