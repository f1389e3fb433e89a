"""A rented GPU is used, or the run stops. The driver is a stand-in: see testbed/cloud/gpus.py."""

import os
import subprocess
import sys

import pytest

from gpulaunch.diagnosis import signatures
from gpulaunch.plan import build, shell
from gpulaunch.plan.facts import Facts
from gpulaunch.plan.gpus import torch_check, unusable_torch
from gpulaunch.runs.record import latest_run
from gpulaunch.spec import settings
from support import write
from testbed.cloud import gpus
from testbed.cloud.gpus import NOT_READY_FILE, Driver

SHOW = f"test ! -e {NOT_READY_FILE} && echo training on $GPULAUNCH_GPUS"


def run(user, *more, **where):
    return ("run", "--name", "job", *user.options(**where), "--launcher", "none", *more)


def become_ready_once_waited_for(user, process):
    assert any("CUDA_ERROR_" in line for line in process.stderr)
    user.cloud.living()[0].host.root(f"rm {NOT_READY_FILE}")


@pytest.mark.default_cloud("aws")
def test_workers_wait_for_cuda_and_a_machine_short_of_a_gpu_is_replaced(user, monkeypatch):
    gpus.install(user.cloud, monkeypatch, Driver(is_ready=False), Driver(broken=1))
    process = user.cli.start(*run(user, "--no-efa", type=user.cloud.large), "--", "sh", "-c", SHOW)
    become_ready_once_waited_for(user, process)
    errors = process.stderr.read()
    assert process.stdout.read().count("] training on 8") == 2, errors
    assert process.wait() == 0
    assert "CUDA finds only 7 of the 8 GPUs" in errors
    [incident] = latest_run("job").incidents
    assert (incident["kind"], incident["id"]) == ("fault", list(user.cloud.instances)[1])
    assert user.cloud.leftovers() == []


@pytest.mark.default_cloud("aliyun")
def test_machines_with_no_driver_are_released_before_the_set_up(user, monkeypatch):
    monkeypatch.delenv(gpus.ALLOW)
    monkeypatch.setenv("GPULAUNCH_CUDA_TIMEOUT", "1")
    done = user.cli(*run(user, "--setup", "echo ran", machines=1), "--", "true", status=3)
    assert "libcuda.so.1" in done.stderr and "--allow-missing-gpus" in done.stderr
    assert "] ran" not in done.stdout + done.stderr
    assert len(user.cloud.instances) == 1 and user.cloud.leftovers() == []


@pytest.mark.default_cloud("aws")
def test_an_only_machine_is_replaced_and_mig_or_a_passing_error_is_no_fault(user, monkeypatch):
    second = Driver(is_ready=False, error=999, has_mig=True)
    gpus.install(user.cloud, monkeypatch, Driver(broken=1), second)
    words = run(user, "--no-efa", type=user.cloud.large, machines=1)
    process = user.cli.start(*words, "--", "sh", "-c", SHOW)
    become_ready_once_waited_for(user, process)
    errors = process.stderr.read()
    assert "] training on 8" in process.stdout.read(), errors
    assert process.wait() == 0
    assert len(user.cloud.instances) == 2 and user.cloud.leftovers() == []


@pytest.mark.full
def test_an_only_machine_is_replaced_just_once_before_the_first_attempt(user, monkeypatch):
    gpus.install(user.cloud, monkeypatch, *[Driver(broken=1)] * 3)
    words = run(user, "--no-efa", type=user.cloud.large, machines=1)
    assert "only 7 of the 8" in user.cli(*words, "--", "true", status=3).stderr
    assert len(user.cloud.instances) == 2 and user.cloud.leftovers() == []


@pytest.mark.full
def test_the_set_up_may_install_the_driver_on_an_image_that_is_named(aliyun, cli, monkeypatch):
    monkeypatch.delenv(gpus.ALLOW)
    monkeypatch.setenv("GPULAUNCH_CUDA_TIMEOUT", "1")
    where = ("run", "--cloud", "aliyun", "--instance-type", aliyun.small, "--image", "ubuntu")
    done = cli(*where, "--yes", "--setup", "echo ran", "--launcher", "none", "--", "true", status=3)
    assert "] ran" in done.stdout + done.stderr
    assert "libcuda.so.1" in done.stderr and aliyun.leftovers() == []


@pytest.mark.full
def test_cuda_that_never_starts_ends_the_run_and_rents_no_more(user, monkeypatch):
    gpus.install(user.cloud, monkeypatch, Driver(is_ready=False))
    monkeypatch.setenv("GPULAUNCH_CUDA_TIMEOUT", "1")
    done = user.cli(*run(user, "--skip-checks", machines=1), "--", "true", status=3)
    assert "Fabric Manager" in done.stderr
    assert len(user.cloud.instances) == 1 and user.cloud.leftovers() == []


@pytest.mark.full
def test_up_returns_only_once_cuda_starts(user, monkeypatch):
    gpus.install(user.cloud, monkeypatch, Driver(is_ready=False))
    process = user.start_up(machines=1)
    become_ready_once_waited_for(user, process)
    assert "warning" not in user.finish(process, 0)


@pytest.mark.full
def test_up_does_not_wait_for_cuda_if_missing_gpus_are_allowed(user, monkeypatch):
    gpus.install(user.cloud, monkeypatch, Driver(is_ready=False))
    monkeypatch.setenv(gpus.ALLOW, "yes")
    assert "CUDA" not in user.finish(user.start_up(machines=1), 0)


@pytest.mark.full
def test_a_torch_without_cuda_is_refused_unless_that_is_allowed(aws, cli, monkeypatch):
    gpus.install(aws, monkeypatch)
    write("train.py", "import gpulaunch_training as t; print('on', t.init().device)")
    where = ("run", "--cloud", "aws", "--instance-type", aws.small, "--yes")
    assert "cannot use the GPUs" in cli(*where, "--", "train.py", status=2).stderr
    assert "] on cpu" in cli(*where, "--allow-missing-gpus", "--", "train.py").stdout


@pytest.mark.parametrize(
    ("cuda", "when_imported", "problem"),
    [
        ("13.0", "False", "2.12.0 is built for CUDA 13.0"),
        ("13.0", "True", ""),  # NVIDIA's forward compatibility package allows this.
        ("12.9", "print('gpulaunch unusable import')", ""),
        (None, "False", "2.12.0 is built for the CPU only"),
    ],
)
def test_a_torch_that_is_too_new_for_the_driver_is_found(project, cuda, when_imported, problem):
    write("torch/version.py", f"__version__, cuda = '2.12.0', {cuda!r}")
    write("torch/__init__.py", f"class cuda: is_available = staticmethod(lambda: {when_imported})")
    env = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin", "PYTHONPATH": str(project)}
    output = subprocess.check_output(["bash", "-c", torch_check(12080)], env=env, text=True)
    assert unusable_torch(output) == problem


def test_the_helper_and_the_trainer_refuse_the_cpu_where_gpus_are_rented(monkeypatch):
    import torch

    from gpulaunch_training import _world
    from gpulaunch_training._errors import TrainingError
    from gpulaunch_training._placement import find_placement
    from gpulaunch_training.horovod import basics as hvd

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert _world.claim_device(find_placement({}), "gloo").type == "cpu"
    monkeypatch.setenv("GPULAUNCH_GPUS", "8")
    with pytest.raises(TrainingError, match="rented with GPUs") as refusal:
        _world.claim_device(find_placement({}), "gloo")
    assert signatures.read(str(refusal.value).encode()).kind == "cuda_unavailable"
    with pytest.raises(TrainingError, match="rented with GPUs"):
        hvd.init()


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("RuntimeError: Error 802: system not yet initialized", "cuda_unavailable"),
        ("RuntimeError: CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED", "cuda_libraries"),
        ("RuntimeError: cuDNN version incompatibility: PyTorch was compiled", "cuda_libraries"),
        ("RuntimeError: CUDA error: CUBLAS_STATUS_INVALID_VALUE when calling", "cuda_libraries"),
    ],
)
def test_errors_of_cuda_are_known(line, kind):
    assert signatures.read(line.encode()).kind == kind


def test_a_wheels_cuda_libraries_come_before_the_images(project):
    wheels, image = project / "packages/nvidia", project / "cuda/lib"
    for path in (wheels / "cudnn/lib", image):
        write(path / "libcudnn.so.9")
    write(wheels / "nccl/lib/libnccl.so.2")
    before = f"/opt/amazon/efa/lib:{image}"
    env = {"PATH": f"{os.path.dirname(sys.executable)}:/usr/bin", "LD_LIBRARY_PATH": before}

    def search_path(billed, allow=False, **variables):
        given = {"PYTHONPATH": str(wheels.parent), **variables}
        words = settings.arguments(
            command="true", launcher="none", env=given, allow_missing_gpus=allow
        )
        spec = settings.run_spec(settings.resolve(words))
        machine = Facts(0, "a", "e", "n", "/h", "/h", "u", gpus=0, cpus=1, billed_gpus=billed)
        [plan] = build.machine_plans(spec, [machine], [str(project)], 1)
        script = f"{plan.script}\n{shell.join(['printenv', 'LD_LIBRARY_PATH'])}"
        return subprocess.check_output(["bash", "-c", script], env=env, text=True).strip()

    assert search_path(1) == search_path(1, allow=True) == f"{wheels}/cudnn/lib:{before}"
    assert search_path(0) == before
    assert search_path(1, LD_LIBRARY_PATH=str(image)) == str(image)
