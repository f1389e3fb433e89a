"""Commands that start with `uv run` or a launcher: what is kept, taken over and refused."""

import shlex
from dataclasses import replace

import pytest

from gpulaunch import records
from gpulaunch.errors import UsageError
from gpulaunch.plan import build
from gpulaunch.plan.facts import Facts
from gpulaunch.runs.redaction import redacted, restored
from gpulaunch.spec import launchers, settings
from gpulaunch.spec.run import RunSpec
from support import write

MACHINE = Facts(0, "10.0.0.1", "ens5", "10.0.0.0/24", "/home/u", "/home/u", "u", gpus=8, cpus=96)


def fitted(text, machines=2, **options):
    spec = settings.run_spec({"command": shlex.split(text), **options})
    return launchers.fitted(spec, machines)


def plans(spec, gpus=(8, 8)):
    machines = [replace(MACHINE, index=index, gpus=count) for index, count in enumerate(gpus)]
    return build.machine_plans(spec, machines, ["/"] * len(gpus), 1)


@pytest.mark.parametrize(
    ("text", "launcher", "workers", "program"),
    [
        ("torchrun --nproc 4 --nnodes=1:4 --node_rank 0 t.py", "torchrun", 4, "python t.py"),
        ("torchrun --nproc-per-node gpu -m a.t", "torchrun", None, "python -m a.t"),
        ("/v/bin/torchrun t.py", "torchrun", None, "/v/bin/python t.py"),
        ("torchrun --no-python ./t", "torchrun", None, "./t"),
        ("python3 -m torch.distributed.launch t.py", "launch", None, "python3 t.py"),
        ("-m torch.distributed.launch --use_env t.py", "torchrun", None, "python t.py"),
        ("accelerate launch --num_processes 8 --multi_gpu t.py", "accelerate", 4, "python t.py"),
        ("accelerate launch --a_new_switch t.py", "accelerate", None, "python t.py"),
        ("-m accelerate.commands.launch --gpu_ids 2,3 t.py", "accelerate", 2, "python t.py"),
        ("deepspeed --num_gpus=2 --num_nodes 2 --module t", "deepspeed", 2, "python -m t"),
        ("uv -q run --extra a --frozen deepspeed t.py", "deepspeed", None, "python t.py"),
        ("uv run -m torch.distributed.run --nproc_per_node 3 t.py", "torchrun", 3, "python t.py"),
        ("uv run -p 3.12 -- t", "torchrun", None, "t"),
    ],
)
def test_the_script_is_found_behind_any_launcher(text, launcher, workers, program):
    spec = fitted(f"{text} --nnodes 9 -m")
    assert (spec.launcher, spec.nproc_per_node, spec.name) == (launcher, workers, "t")
    assert shlex.join(spec.command.program) == program
    assert spec.command.arguments == ("--nnodes", "9", "-m")
    assert shlex.join(spec.command.words).endswith(f"{text} --nnodes 9 -m")
    assert records.decode(RunSpec, records.encode(spec)) == spec


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("torchrun --nnodes 4 t.py", {}, "--nnodes=4, but the run has 2 machines"),
        ("torchrun --nnodes 2 t.py", {"min_machines": 1}, "has 1 to 2 machines"),
        ("torchrun --standalone t.py", {}, "--standalone, but"),
        ("torchrun --node_rank 1 t.py", {}, "its own rank"),
        ("torchrun --nproc_per_node x t.py", {}, "not a whole number"),
        ("torchrun --nproc_per_node 2 t.py", {"nproc_per_node": 4}, "--nproc-per-node is 4"),
        ("torchrun --nproc_per_node 2", {}, "nothing to run"),
        ("torchrun t.py", {"launcher": "mpirun"}, "--launcher is mpirun"),
        ("accelerate launch --num-machines 1 t.py", {}, "--num-machines=1, but"),
        ("accelerate launch --num_processes 3 t.py", {}, "evenly among 2 machines"),
        ("deepspeed --num_nodes 3 t.py", {}, "pass --machines 3"),
        ("deepspeed -H hosts t.py", {}, "cannot have -H"),
        ("deepspeed --include a@b:0 t.py", {}, "cannot have --include"),
        ("uv run mpirun t.py", {}, "leave mpirun out"),
        ("uv run --directory a t.py", {}, "--workdir"),
    ],
)
def test_what_contradicts_the_run_is_refused(text, options, message):
    with pytest.raises(UsageError, match=message):
        fitted(text, **options)


def test_contradictions_and_a_missing_config_are_found_before_any_machine_is_made(cli, home):
    write("t.py")
    start = ("run", "--machines", 2, "--", "accelerate", "launch")
    assert "has 2 machines" in cli(*start, "--num_machines", 4, "t.py", status=2).stderr
    assert "there is no c.yaml" in cli(*start, "--config_file", "c.yaml", "t.py", status=2).stderr
    assert not list(home.glob("local/*"))


@pytest.mark.parametrize("text", ["torchrun --nnodes 7 t.py", "accelerate launch t.py"])
def test_with_launcher_none_the_command_runs_as_typed(text):
    spec = fitted(text, launcher="none")
    assert (spec.launcher, spec.name) == ("none", text.split()[0])
    assert shlex.join(plans(spec)[1].argv).endswith(text)


def test_torchrun_keeps_its_other_options_and_gets_our_addresses():
    spec = fitted("torchrun --master_port 1 --rdzv-backend c10d -t 3 --max-restarts 2 t.py")
    argv = plans(spec)[1].argv
    assert "-t=3" in argv and "c10d" not in str(argv) and "--master_port=1" not in argv
    assert spec.max_restarts == 2 and "leaves out --master_port, --rdzv-backend" in spec.notes[0]


def test_accelerate_starts_each_machines_own_number_of_workers():
    argvs = [plan.argv for plan in plans(fitted("accelerate launch t.py"), gpus=(8, 2))]
    assert [argv[argv.index("--num_processes") + 1] for argv in argvs] == ["16", "4"]


def test_settings_that_would_be_lost_and_idle_gpus_get_a_warning(project, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(project))
    write("accelerate/default_config.yaml")
    write(".deepspeed_env")
    assert "default_config.yaml is not sent" in fitted("accelerate launch t.py").notes[0]
    spec = fitted("deepspeed --num_gpus 4 t.py", workdir=str(project))
    notes = " ".join(build.notes(spec, [MACHINE]))
    assert ".deepspeed_env is not read" in notes and "fewer workers than GPUs" in notes


def test_a_secret_among_uvs_options_is_not_recorded(monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    spec = fitted(
        "uv run --index https://u:hunter2@i torchrun --role hunter2 t.py", secret=("KEY",)
    )
    assert "hunter2" not in str(records.encode(redacted(spec)))
    assert restored(redacted(spec), {"KEY": "hunter2"}) == spec


def test_a_project_with_no_torch_needs_no_torchrun(project):
    write("uv.lock", 'name = "jax"')
    assert fitted("uv run t.py", workdir=str(project)).launcher == "none"
    assert fitted("uv run --with torch t.py", workdir=str(project)).launcher == "torchrun"
    write("uv.lock", 'name = "torch"')
    assert fitted("uv run t.py", workdir=str(project)).launcher == "torchrun"


def test_a_project_whose_files_would_not_be_sent_gets_a_warning(cli):
    def notes():
        return " ".join(cli.json("run", "--dry-run", "--", "uv", "run", "t.py")["notes"])

    write("t.py")
    assert "no pyproject.toml is synced" in notes()
    write("pyproject.toml")
    write("uv.lock")
    assert "is synced" not in notes()
    write(".gitignore", "uv.lock")
    assert "no uv.lock is synced" in notes()
