"""What is wrong with an image, a login or a machine is named, with its remedy."""

import json

import pytest

from gpulaunch.common.containers import PASSWORD_VARIABLE, USER_VARIABLE, ImageName
from support import write
from testbed.containers import ADDRESS, LOGIN

DIGEST = "sha256:" + "0" * 64


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("python", "docker.io/library/python:latest"),
        ("pytorch/pytorch:2.8.0", "docker.io/pytorch/pytorch:2.8.0"),
        ("localhost/a", "localhost/a:latest"),
        ("host:5000/a/b_c", "host:5000/a/b_c:latest"),
        (f"nvcr.io/nvidia/pytorch:25.06-py3@{DIGEST}", f"nvcr.io/nvidia/pytorch@{DIGEST}"),
    ],
)
def test_a_name_is_read_as_docker_reads_it(typed, meant):
    assert str(ImageName.parse(typed)) == meant


@pytest.mark.parametrize(
    ("option", "said"),
    [
        ("--image=nvcr.io/nvidia/pytorch:25.06-py3", "pass: --container nvcr.io/nvidia/pytorch:"),
        ("--image=docker:ubuntu:24.04", "pass: --container ubuntu:24.04"),
        ("--image=pytorch/pytorch:latest", "is a container image"),
        ("--container=ami-0123456789abcdef0", "Give it to --image"),
        ("--container=Team/Train", "in lower case"),
        ("--container=--privileged", "expected [REGISTRY/]NAME"),
        ("--container=ada:hunter2@example.com/a", "no login before it"),
        ("--container-mount=data", "start with / or ~/"),
        ("--container-mount=/a:/b:z", "SOURCE[:TARGET][:ro]"),
        ("--container-option=--user=0", "decides --user itself"),
        ("--container-option=--net host", "decides --net itself"),
        ("--container-option=-eTOKEN=hunter2", "Use --env or --secret"),
        ("--container-option=SYS_PTRACE", "together with its value"),
        ("--collect=~/results", "would go with its container"),
        ("--collect=../results", "would go with its container"),
        ("--collect=/tmp/*.pt", "add a --container-mount"),
        ("--container=none", "there is no --container for it"),
    ],
)
def test_a_slip_is_refused_by_the_dry_run(cli, option, said):
    write("train.py")
    usual = ("--cloud=aws", "--gpus=T4", "--container=a", "--container-mount=/a", "--dry-run")
    error = cli("run", *usual, option, "--", "train.py", status=2).stderr
    assert said in error and "hunter2" not in error


def test_what_a_container_shares_with_its_machine_may_be_collected(cli):
    write("train.py")
    write("hosts.txt", "a\n")
    run = ("run", "--dry-run", "--container=a", "--container-mount=~/kept:/out")
    paths = [f"--collect={path}" for path in ("*.pt", ".", "~/kept/*", "/home/ubuntu/kept")]
    cli(*run, *paths, "--cloud=aws", "--gpus=T4", "--", "train.py")
    cli(*run, *paths, "--hosts=hosts.txt", "--", "train.py")
    cli(*run, "--collect=~/other", "--hosts=hosts.txt", "--", "train.py", status=2)


def test_the_dry_run_shows_the_engines_commands_and_no_password(cli):
    write("train.py")
    write("hosts.txt", "a gpus=2,3\n")
    login = {USER_VARIABLE: "ada", PASSWORD_VARIABLE: "hunter2"}
    run = ("run", "--dry-run", "--container", "example.com/a:1")
    on_hosts = cli(*run, "--hosts", "hosts.txt", "--", "train.py", env=login).stdout
    assert "docker pull example.com/a:1" in on_hosts and "hunter2" not in on_hosts
    assert """--gpus '"device=2,3"'""" in on_hosts and "memlock" not in on_hosts
    assert "Also mounted" not in on_hosts

    rented = ("--cloud", "aws", "--instance-type", "p5.48xlarge", "--machines", 2, "--json")
    lines = json.loads(cli(*run, *rented, "--", "train.py").stdout)["container_commands"][1]
    rdma = "--device /dev/infiniband --cap-add IPC_LOCK --ulimit memlock=-1:-1"
    assert {"--gpus all", rdma} <= {line.strip(" \\") for line in lines}
    half = {USER_VARIABLE: "ada"}
    assert "set both" in cli(*run, "--", "train.py", env=half, status=2).stderr


def test_a_machine_names_what_the_client_could_not_find_out(cli, bed, engines, registry):
    registry.push("shell:1", parts=["shell"])
    registry.push("empty:1", parts=[])
    registry.push("other:1", parts=[], architecture="s390x")
    registry.push("train:1")
    (host,), (bare,) = engines.boot(1), bed.boot(1)
    write("hosts.txt", host.name)
    cli("up", "job", "--hosts", "hosts.txt")
    blind = {"REQUESTS_CA_BUNDLE": ""}  # The client then does not trust the registry.

    def error(image, *options, status=2, **env):
        up = ("up", "job", "--container", f"{ADDRESS}/{image}", *options)
        return cli(*up, env=blind | env, status=status).stderr

    assert "has no 10.77.0.253/train:2" in error("train:2")
    assert "refused the login" in error("train:1", **{PASSWORD_VARIABLE: "wrong"})
    assert "needs a login" in error("train:1", **{USER_VARIABLE: "", PASSWORD_VARIABLE: ""})
    assert "It is for s390x" in error("other:1")
    assert "has no bash" in error("empty:1")
    assert "has no Python 3.8" in error("shell:1")
    assert "the machine has no /nothing" in error("shell:1", "--container-mount", "/nothing")
    assert "cannot give the machine's GPUs" in error("shell:1", "--container-option=--gpus=all")
    host.root("mount -o remount,size=30m /var/lib")
    assert "no room for 10.77.0.253/train:1 in /var/lib/docker" in error("train:1", status=3)
    assert engines.docker(host, "ps -aq") == ""
    assert not [path for path in host.files() if "container/login" in path]
    assert cli("exec", "job", "--", "hostname").stdout == f"{host.name}\n"

    host.root("chgrp root /run/docker.sock")
    assert "usermod -aG docker" in error("shell:1")
    write("hosts.txt", bare.name)
    run = ("run", "--hosts", "hosts.txt", "--container", f"{ADDRESS}/train:1", "--", "true")
    assert "needs Docker or Podman" in cli(*run, status=2).stderr


@pytest.mark.default_cloud("aws")
def test_nothing_is_rented_for_an_image_that_cannot_work(cli, cloud, registry):
    registry.push("other:1", parts=[], architecture="s390x")

    def error(image, **env):
        rented = ("--cloud", cloud.name, "--instance-type", cloud.small, "--yes")
        run = ("run", *rented, "--container", f"{ADDRESS}/{image}", "--", "true")
        return cli(*run, env=env, status=2).stderr

    assert "has no 10.77.0.253/other:2" in error("other:2")
    assert "has no 10.77.0.253/none:latest" in error("none")
    assert f"refused the login of {LOGIN[0]}" in error("other:1", **{PASSWORD_VARIABLE: "wrong"})
    assert "needs a login" in error("other:1", **{USER_VARIABLE: "", PASSWORD_VARIABLE: ""})
    assert "It is for s390x. Build it with --platform linux/amd64" in error("other:1")
    assert not cloud.instances
