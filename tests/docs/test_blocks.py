"""Every block of the manual is run, or checked, as the words after its opening fence say."""

import re
import subprocess
import warnings

import pytest

from docs import commands, manual
from gpulaunch.cluster import machines
from gpulaunch.runs import record as records
from gpulaunch.spec import hosts, schedule, settings
from support import write

KINDS = {
    "sh": "commands that need a cloud or hosts; they are parsed, and dry-run if they can be",
    "sh run": "commands that are run on the local cloud",
    "python": "a program that is run",
    "yaml job": "a job file",
    "yaml sweep": "a sweep's job file",
    "yaml config": "a config",
    "yaml schedule": "an ImageNet schedule",
    "text hosts": "a hosts file",
    "text output": "what a command prints, or a drawing",
}
# It spares four imports of torch. The real examples are run under --full.
WAITS_FOR_A_NOTICE = """
    import os, time
    is_first = os.environ["GPULAUNCH_ATTEMPT"] == "0"
    while is_first and not os.path.exists(os.environ["GPULAUNCH_STOP_FILE"]):
        time.sleep(0.05)
"""
BLOCKS = [block for page in manual.PAGES for block in manual.blocks(page)]


def each(kind):
    return pytest.mark.parametrize("block", [b for b in BLOCKS if b.kind == kind], ids=str)


def test_every_block_says_what_it_is():
    unknown = [str(block) for block in BLOCKS if block.kind not in KINDS]
    choices = "".join(f"\n  ```{kind}: {meaning}" for kind, meaning in KINDS.items())
    assert not unknown, f"Open {', '.join(unknown)} with one of:{choices}"


@each("text output")
def test_no_command_passes_for_output(block):
    assert not re.search(r"^(\$ )?(scripts/|gpulaunch [a-z]|python )", block.text, re.M)


@each("sh")
def test_commands_parse_and_plan(reader, cli, block):
    commands.check(block.text, cli)


@pytest.mark.parametrize(
    "line",
    [
        "gpulaunch luanch",
        "gpulaunch logs demo --folow",
        "gpulaunch offers --gpus 8:H100:x",
        "gpulaunch volumes create disks",
        "gpulaunch run -- absent.py",
        "python -m gpulaunch_training.imagenet --sample-data --arch resnet9",
        "scripts/absent",
        "make",
    ],
)
def test_a_wrong_command_is_noticed(reader, cli, line):
    with pytest.raises((Exception, SystemExit)):
        commands.check(line, cli)


@each("sh run")
def test_commands_run(reader, launcher, block):
    if launcher == "none":
        write("examples/resumable.py", WAITS_FOR_A_NOTICE)
        write("examples/trainer.py", WAITS_FOR_A_NOTICE)
    done = subprocess.run(
        ["bash", "-ec", block.text], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    runs = [records.latest_run(name) for name in records.run_names()]
    assert all(run.state == "succeeded" for run in runs) and not machines.every_job()
    assert sum(run.attempts - 1 for run in runs) == block.text.count("gpulaunch preempt")


@each("python")
def test_python_runs(reader, home, request, block):
    write(home / "config.yaml", "launcher: none")
    names = {"__name__": "__main__"}
    if block.page.name == "training.md":
        from docs import stand_ins

        names |= stand_ins.names()
        request.addfinalizer(stand_ins.leave_group)
    with warnings.catch_warnings(action="ignore"):  # torch's, about this small computer.
        exec(compile(block.text, str(block), "exec"), names)
    assert not machines.every_job()


@each("yaml job")
def test_job_files_plan(reader, cli, block):
    assert cli.json("run", write("job.yaml", block.text), "--dry-run")["machines"]


@each("yaml sweep")
def test_sweep_files_plan(reader, cli, block):
    assert cli.json("sweep", write("job.yaml", block.text), "--dry-run")["trials"]


@each("yaml config")
def test_configs_are_read(reader, home, block):
    write(home / "config.yaml", block.text)
    found = [
        (settings.resolve(settings.arguments(cloud=cloud)), settings.own_images(cloud))
        for cloud in ("aws", "aliyun")
    ]
    assert any(
        images or chosen.keys() - {"cloud", "env", "secret", "collect"} for chosen, images in found
    )


@each("yaml schedule")
def test_schedules_plan(reader, cli, block):
    path = write("schedule.yaml", block.text)
    assert schedule.load(str(path)).phases
    cli("imagenet", "--schedule", path, "--synthetic-data", "--dry-run")


@each("text hosts")
def test_hosts_files_are_read(project, block):
    lines = [line for line in block.text.splitlines() if line and not line.startswith("#")]
    assert len(hosts.read(write("hosts.txt", block.text))) == len(lines)
