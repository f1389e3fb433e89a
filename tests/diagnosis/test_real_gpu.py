"""The checks and the diagnosis, against NVIDIA's own driver and torch's own errors."""

import subprocess
import sys

import pytest

import gpulaunch
from gpulaunch.cluster import cuda
from gpulaunch.diagnosis.health_check import gpu_use
from gpulaunch.plan import gpus
from support import eventually, write

pytestmark = pytest.mark.gpu

HOLDS_A_GIGABYTE = """
    import time, torch
    held = torch.ones(1 << 28, device="cuda")
    print("holding", flush=True)
    time.sleep(900)
"""
# Rank 1 fails, while rank 0 waits for it in NCCL.
FAILS = """
    import sys, torch, torch.distributed as dist
    dist.init_process_group("nccl")
    numbers = torch.ones(4, device="cuda")
    dist.all_reduce(numbers)
    if dist.get_rank() == 1:
        eval(sys.argv[1])
    dist.all_reduce(numbers)
    print(numbers.tolist())
"""


@pytest.fixture
def conn(project):
    return gpulaunch.make_job("job").tasks[0]._conn


def test_cuda_starts_and_finds_the_gpus_that_nvidia_smi_lists(conn):
    listed = subprocess.check_output(["nvidia-smi", "--list-gpus"], text=True).splitlines()
    found = cuda.status(conn)
    assert (found["code"], found["error"], found["devices"]) == (0, "", len(listed))
    served = f"CUDA Version: {found['version'] // 1000}.{found['version'] % 1000 // 10} "
    assert served in subprocess.check_output(["nvidia-smi"], text=True)


def test_a_torch_for_a_newer_cuda_is_refused_only_if_it_sees_no_gpu(conn):
    def problem(variables):
        done = gpulaunch.make_job("job").tasks[0].run(f"{variables} {gpus.torch_check(1000)}")
        return gpus.unusable_torch(done)

    assert problem("") == ""
    assert "is built for CUDA" in problem("CUDA_VISIBLE_DEVICES=")


def test_doctor_times_nccl(cli, record_property):
    cli("up", "job", "--machines", 2)
    found = {f["subject"]: f for f in cli.json("doctor", "job", "--network")}
    assert "NVIDIA" in found["GPU count"]["text"]
    assert "bit/s with NCCL" in found["all-reduce"]["text"]
    record_property("timed", found["all-reduce"]["text"])


def test_memory_that_another_process_holds_is_seen(cli, conn):
    script = write("holds.py", HOLDS_A_GIGABYTE)
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert holder.stdout.readline() == "holding\n"
            _, used, total = eventually(lambda: gpu_use(conn))
            found = {f["subject"]: f for f in cli.json("doctor", "job")}
        finally:
            holder.kill()
    assert 1 << 30 < used < total
    assert found["GPU processes"]["level"] == "warning"


def test_what_a_standby_worker_imports_takes_no_gpu_memory(home):
    program = "import os, torch, torch._dynamo; print(os.getpid(), flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    query = ["nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader"]
    for first, is_listed in [("", False), ("import torch; torch.ones(1, device='cuda'); ", True)]:
        with subprocess.Popen([sys.executable, "-c", first + program], **pipes) as worker:
            pid = worker.stdout.readline().strip()
            assert (pid in subprocess.check_output(query, text=True).split()) == is_listed
            worker.communicate("\n")


@pytest.mark.parametrize(
    ("fault", "kind", "advice"),
    [
        ("torch.empty(1 << 40, device='cuda')", "cuda_out_of_memory", "batch size"),
        ("numbers[torch.tensor([9], device='cuda')].item()", "exception", "CUDA_LAUNCH_BLOCKING"),
        ("torch.cuda.set_device(9)", "exception", "LOCAL_RANK"),
    ],
    ids=["memory", "index", "device"],
)
def test_the_rank_that_failed_is_blamed_and_not_the_one_that_waited(cli, fault, kind, advice):
    write("train.py", FAILS)
    done = cli("run", "--name", "job", "--machines", 2, "--", "train.py", fault, status=1)
    why = cli.json("why", "job")
    assert (why["kind"], why["rank"]) == (kind, 1)
    assert advice in done.stderr
