"""Real launchers and frameworks: all workers form one world, or the user is told."""

import json
import re
import sys
from pathlib import Path

import pytest

from support import AWKWARD_ARGUMENTS, eventually, write

REPORT = """
    import json, os, sys
    {start}
    report = {{"rank": rank, "world": world, "argv": sys.argv[1:], "env": dict(os.environ)}}
    with open(os.path.join(os.environ["GPULAUNCH_OUTPUT_DIR"], f"{{rank}}.json"), "w") as file:
        json.dump(report, file)
    print("I am", rank, flush=True)
    import torch.distributed as dist
    if dist.is_initialized():
        dist.barrier()
    os._exit(0)  # Gloo's threads now and then abort a process that is already finishing.
"""
TORCH = """import torch, torch.distributed as dist
    dist.init_process_group("gloo")
    torch.ones(1, requires_grad=True).sum().backward()
    rank, world = dist.get_rank(), dist.get_world_size()"""
ACCELERATE = """from accelerate import Accelerator
    accelerator = Accelerator()
    rank, world = accelerator.process_index, accelerator.num_processes"""
LIGHTNING = """import lightning
    trainer = lightning.Trainer(logger=False)
    trainer.strategy.setup_environment()
    rank, world = trainer.global_rank, trainer.world_size"""
FABRIC = """import lightning
    fabric = lightning.Fabric()
    fabric.launch()
    rank, world = fabric.global_rank, fabric.world_size"""

ONE_BOX = """
    compute_environment: LOCAL_MACHINE
    distributed_type: {}
    mixed_precision: bf16
    num_machines: 1
    num_processes: 8
    machine_rank: 0
    gpu_ids: 0,1,2,3,4,5,6,7
    rdzv_backend: c10d
    {}
"""


@pytest.fixture
def on_hosts(bed, cli):
    """Runs a command on hosts, checks that they formed one world, and returns its reports."""

    def run(start, *command, hosts="h1\nh2", workers=2, options=()):
        bed.boot(len(hosts.splitlines()))
        write("t.py", REPORT.format(start=start))
        where = ("--hosts", write("hosts.txt", hosts), "--venv", sys.prefix, "--output", "out")
        done = cli("run", *where, "--env", "OMP_NUM_THREADS=1", *options, "--", *command)
        logged = sorted(re.findall(r"r(\d)\] I am (\d)", done.stdout))
        assert logged == [(str(rank), str(rank)) for rank in range(workers)]
        assert "separate copy" not in done.stderr
        reports = [json.loads(path.read_text()) for path in Path("out").rglob("[0-9].json")]
        assert [report["world"] for report in reports] == [workers] * workers
        return sorted(reports, key=lambda report: report["rank"])

    return run


def test_accelerate_launch_forms_one_world_with_a_config_for_one_machine(on_hosts):
    write("one box.yaml", ONE_BOX.format("'NO'", ""))
    command = ("accelerate", "launch", "--config_file", "one box.yaml", "t.py")
    for report in on_hosts(ACCELERATE, *command, *AWKWARD_ARGUMENTS):
        assert report["argv"] == AWKWARD_ARGUMENTS
        assert report["env"]["ACCELERATE_MIXED_PRECISION"] == "bf16"


@pytest.mark.full
@pytest.mark.parametrize(
    ("kind", "section", "variable"),
    [
        ("FSDP", "fsdp_config: {fsdp_version: 2}", "FSDP_VERSION"),
        (
            "DEEPSPEED",
            "deepspeed_config: {zero_stage: 2, deepspeed_multinode_launcher: pdsh}",
            "ACCELERATE_DEEPSPEED_ZERO_STAGE",
        ),
    ],
)
def test_accelerate_keeps_the_mode_in_its_config(on_hosts, kind, section, variable):
    write("c.yaml", ONE_BOX.format(kind, section))
    command = ("-m", "accelerate.commands.launch", "--config_file", "c.yaml", "t.py")
    for report in on_hosts(TORCH, *command, hosts="h1\nh2 slots=2", workers=3):
        assert report["env"][f"ACCELERATE_USE_{kind}"] == "true"
        assert report["env"][variable] == "2"
    assert not list(Path("out").rglob(".deepspeed_env"))


@pytest.mark.full
def test_accelerate_launch_with_one_worker(on_hosts):
    on_hosts(ACCELERATE, "accelerate", "launch", "--multi_gpu", "t.py", hosts="h1", workers=1)


@pytest.mark.long
def test_deepspeed_forms_one_world_and_leaves_the_chosen_gpus_visible(on_hosts):
    command = ("deepspeed", "--include", "localhost:5", "t.py", *AWKWARD_ARGUMENTS)
    for report in on_hosts(TORCH, *command):
        assert report["argv"] == ["--local_rank=0", *AWKWARD_ARGUMENTS]
        assert report["env"]["CROSS_RANK"] == str(report["rank"])
        assert report["env"]["CUDA_VISIBLE_DEVICES"] == "5"


@pytest.mark.full
def test_torchrun_as_the_command(on_hosts):
    command = ("torchrun", "--nproc_per_node", 2, "--nnodes", 2, "--master_addr", "old", "t.py")
    on_hosts(TORCH, *command, workers=4)


@pytest.mark.full
@pytest.mark.parametrize(
    "start", [ACCELERATE, LIGHTNING, FABRIC], ids=["accelerate", "lightning", "fabric"]
)
def test_a_script_that_names_no_sizes_forms_one_world(on_hosts, start):
    on_hosts(start, "t.py")


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["accelerate launch", "deepspeed"])
def test_stacks_and_why_see_through_the_launcher(cli, project, launcher):
    script = """
        import os, sys, time
        def wait_for_test():
            print("waiting")
            while os.environ["RANK"] == "0" or not os.path.exists(sys.argv[-1]):
                time.sleep(0.05)
        wait_for_test()
        raise KeyError("no such column")
    """
    write("t.py", script)
    cli("run", "--machines", 2, "--detach", "--", *launcher.split(), "t.py", project / "go")
    eventually(lambda: cli("logs", "t").stdout.count("] waiting") == 2, 300)
    assert "wait_for_test" in cli("stacks", "t").stdout
    write("go")
    eventually(lambda: "no such column" in cli("logs", "t").stdout)
    cli("attach", "t", status=1)
    why = cli("why", "t").stdout
    assert "rank 1" in why and "KeyError" in why


@pytest.mark.full
@pytest.mark.parametrize("launcher", ["accelerate launch", "deepspeed"])
def test_a_run_under_the_launcher_survives_a_preemption(cli, launcher):
    script = """
        import os, pathlib, time
        saved = pathlib.Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"], "saved")
        if saved.exists():
            print("resumed from", saved.read_text())
        else:
            print("waiting")
            while not os.path.exists(os.environ["GPULAUNCH_STOP_FILE"]):
                time.sleep(0.05)
            if os.environ["RANK"] == "0":
                saved.write_text("step 7")
    """
    write("t.py", script)
    cli("run", "--machines", 2, "--detach", "--", *launcher.split(), "t.py")
    eventually(lambda: cli("logs", "t").stdout.count("] waiting") == 2, 300)
    cli("preempt", "t", "--machine", 0, "--yes")
    assert cli("attach", "t").stdout.count("resumed from step 7") == 2


@pytest.mark.full
def test_deepspeed_is_no_success_if_its_workers_parent_is_killed(cli):
    script = """
        import os, psutil, time
        if os.environ["RANK"] == "1":
            psutil.Process().parent().parent().kill()
        time.sleep(600)
    """
    write("t.py", script)
    done = cli("run", "--machines", 2, "--", "deepspeed", "t.py", status=1)
    assert "deepspeed ended before its workers had finished" in done.stderr


ALONE = """
    import os, sys, time, torch
    step = lambda: torch.ones(1, requires_grad=True).sum().backward()
    (torch.compile(step, backend="eager") if "--join" in sys.argv else step)()
    while not os.path.exists(sys.argv[1]):
        time.sleep(0.05)
    if "--join" in sys.argv:
        torch.distributed.init_process_group("gloo")
        torch.distributed.barrier()
    os._exit(0)
"""


@pytest.mark.parametrize("ending", ["--apart", pytest.param("--join", marks=pytest.mark.full)])
def test_workers_that_train_apart_get_a_warning_while_they_run(cli, project, mpirun, ending):
    write("t.py", ALONE)
    options = ("--machines", 2, "--launcher", "mpirun", "--output", "out")
    process = cli.start("run", *options, "--", "t.py", project / "go", ending)
    assert any("each trains a separate copy" in line for line in process.stderr)
    write("go")
    summary = "".join(process.communicate())
    assert process.returncode == 0
    risks = json.loads(Path("out/run.json").read_text())["risks"]
    assert ("separate_copies" in risks) == ("separate copy" in summary) == (ending == "--apart")
