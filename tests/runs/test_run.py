"""`gpulaunch run`, with real launchers."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from support import AWKWARD_ARGUMENTS, processes_with, tree, unique_sleep, write

REPORT = """
    import json, os, sys
    path = os.path.join(os.environ["GPULAUNCH_OUTPUT_DIR"], os.environ["RANK"] + ".json")
    os.makedirs(os.path.dirname(path), exist_ok=True)
    json.dump({"argv": sys.argv[1:], "env": dict(os.environ), "cwd": os.getcwd()}, open(path, "w"))
    print("rank", os.environ["RANK"], "reporting")
"""


@pytest.fixture(params=["torchrun", "launch", "mpirun", "none"])
def launcher(request):
    if request.param == "mpirun":
        request.getfixturevalue("mpirun")
    return request.param


@pytest.mark.sample("torchrun", "mpirun")
def test_workers_get_exactly_the_arguments_and_their_own_variables(cli, launcher):
    write("train.py", REPORT)
    each = 1 if launcher == "none" else 2
    done = cli(
        *("run", "--machines", 2, "--nproc-per-node", each, "--launcher", launcher),
        *("--env", "T=ab$cd 'x'", "--env", "PATH=/opt/x:$PATH", "--output", "out"),
        *("--", "train.py", *AWKWARD_ARGUMENTS, "--save={checkpoint_dir}/x"),
    )
    for rank in range(2 * each):
        machine, local_rank = divmod(rank, each)
        seen = json.loads(Path(f"out/outputs/{rank}.json").read_text())
        env = seen["env"]
        extra = [f"--local-rank={local_rank}"] if launcher == "launch" else []
        save = f"--save={env['GPULAUNCH_CHECKPOINT_DIR']}/x"
        assert seen["argv"] == [*extra, *AWKWARD_ARGUMENTS, save]
        names = ("LOCAL_RANK", "GROUP_RANK", "GPULAUNCH_MACHINE", "LOCAL_WORLD_SIZE", "WORLD_SIZE")
        assert [int(env[n]) for n in names] == [local_rank, machine, machine, each, 2 * each]
        assert env["T"] == "ab$cd 'x'"
        assert re.search(r"(^|:)/opt/x:.*/usr/bin", env["PATH"])
        assert seen["cwd"] == f"{env['HOME']}/workdir"
        assert env["HOME"].endswith(f"/{machine}/home")
        assert f"[m{machine} r{rank}] rank {rank} reporting\n" in done.stdout
    assert cli.json("ls") == []


@pytest.mark.sample("torchrun", "mpirun")
def test_the_dry_run_is_the_run(cli, home, launcher):
    write("train.py", "print('hello')")
    arguments = ("--machines", 2, "--launcher", launcher, "--", "train.py", "a b")
    plan = cli.json("run", "--dry-run", *arguments)
    text = cli("run", "--dry-run", *arguments).stdout
    assert not home.exists() and not Path("gpulaunch-runs").exists()
    cli("run", *arguments)
    for machine in plan["machines"]:
        ran = Path(plan["output"], f"task-{machine['index']}.cmd").read_text()
        assert machine["script"] in text
        planned = machine["script"]
        assert re.fullmatch(re.escape(planned).replace(re.escape('"$port"'), r"\d+"), ran)


def test_a_dry_run_can_be_pasted_into_a_shell(cli):
    write("train.py", "import sys; print(sys.argv[1:])")
    text = cli(
        "run", "--dry-run", "--launcher", "none", "--", "train.py", *AWKWARD_ARGUMENTS
    ).stdout
    path = f"PATH={Path(cli.program[0]).parent}:$PATH\n"
    pasted = subprocess.run(["bash"], input=path + text, capture_output=True, text=True)
    assert pasted.stdout == f"{AWKWARD_ARGUMENTS}\n"


@pytest.mark.parametrize(
    "command",
    [
        ["python3", "-B", "sub/t.py"],
        ["-m", "sub.t"],
        ["tool"],
        ["plain.sh"],
        ["{project}/sub/t.py"],
    ],
)
def test_every_form_of_command_runs_the_synced_copy(cli, project, command):
    write("sub/t.py", "import os, sys; print(os.path.abspath(__file__), *sys.argv[1:])")
    write("tool", '#!/bin/sh\necho "$PWD/$0" "$@"\n', 0o755)
    write("plain.sh", 'echo "$PWD/$0" "$@"\n')
    command = [word.format(project=project) for word in command]
    done = cli("run", "--launcher", "none", "--", *command, "-x")
    assert re.search(r"/home/workdir/\S+ -x\n", done.stdout)


def test_a_job_file_is_run_and_flags_beat_it(cli):
    write("code/train.py", "import os, sys; print(os.environ['A'], os.environ['B'], sys.argv[1:])")
    write(
        "job.yaml",
        """
        name: from-file
        machines: 3
        launcher: none
        workdir: code
        env: {A: 3.10, B: no}
        command: train.py --tag "a b"
        """,
    )
    done = cli("run", "job.yaml", "--machines", 1, "--env", "B=flag")
    assert done.stdout.startswith("[m0 r0] 3.10 flag ['--tag', 'a b']\nRun 1 of from-file: succ")
    assert done.stderr.startswith("No cloud was named, so the machines are local")


@pytest.mark.sample("torchrun", "mpirun")
def test_when_one_rank_fails_all_stop_and_no_process_survives(cli, launcher, tmp_path):
    sleep = unique_sleep()
    write(
        "train.py",
        f"""
        import os, pathlib, signal, subprocess, sys, time
        subprocess.run("(trap '' TERM HUP; env -i setsid {sleep} >/dev/null 2>&1 &)", shell=True)
        ready = pathlib.Path(sys.argv[-1])
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ready.touch()
            time.sleep(900)
        while not ready.exists():
            time.sleep(0.02)
        raise ValueError("bad batch")
        """,
    )
    ready = tmp_path / "ready"
    done = cli("run", "--machines", 2, "--launcher", launcher, "--", "train.py", ready, status=1)
    assert "error: rank 1 on machine 1 failed with status 1\n" in done.stderr
    assert "| ValueError: bad batch" in done.stderr
    assert not processes_with(sleep) and not processes_with(str(ready))
    assert cli.json("ls") == []


def test_nothing_outlives_a_good_run_on_machines_that_stay(cli):
    sleep = unique_sleep()
    cli("run", "--keep", "--launcher", "none", "--", "bash", "-c", f"(env -i setsid {sleep} &)")
    assert not processes_with(sleep)
    assert [(job["name"], job["state"]) for job in cli.json("ls")] == [("bash", "idle")]


@pytest.mark.full
def test_a_killed_rank_is_named_rather_than_the_peer_that_missed_it(cli):
    write(
        "train.py",
        """
        import os, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        total = torch.ones(1)
        dist.all_reduce(total)
        print("sum", total.item())
        dist.barrier()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), 9)
        dist.all_reduce(total)
        """,
    )
    done = cli("run", "--machines", 2, "--", "train.py", status=1)
    assert "[m0 r0] sum 2.0" in done.stdout
    assert "error: rank 1 on machine 1 was killed by SIGKILL" in done.stderr


@pytest.mark.full
def test_set_up_is_skipped_until_it_is_edited(cli):
    def count(setup, *flags):
        options = ("--keep", "--launcher", "none", "--env", "WORD=ran", "--setup", setup, *flags)
        return cli("run", *options, "--", "cat", "runs").stdout.count("ran")

    assert count("echo $WORD >>runs\r\n") == count("echo $WORD >>runs\r\n") == 1
    assert count("echo $WORD >> runs", "--skip-setup") == 1
    assert count("echo $WORD >> runs") == 2


def test_set_up_that_fails_alike_on_16_machines_gives_one_message(cli):
    setup = 'echo "in $HOME"\nfalse | tee log\necho ok'
    done = cli(
        "run", "--machines", 16, "--launcher", "none", "--setup", setup, "--", "true", status=1
    )
    error = done.stderr[done.stderr.index("error: ") :].splitlines()
    assert error[0] == "error: machines 0-15: set-up failed with status 1"
    assert error[2:] == ["  | set-up stopped at line 2: false | tee log"]
    assert cli.json("ls") == []


def test_what_an_existing_job_lacks_is_named_before_the_launch(cli):
    cli("up", "old")
    options = ("run", "--name", "old", "--launcher", "none", "--")
    assert "no program called absent" in cli(*options, "absent", status=2).stderr
    assert "no absent.py in the working folder" in cli(*options, "absent.py", status=2).stderr


@pytest.mark.sample("torchrun", "mpirun")
def test_a_secret_reaches_the_workers_and_nowhere_else(cli, home, project, launcher):
    secret = "s3cr3t'v$lue"
    write(
        "train.py",
        """
        import os, subprocess, sys, time
        token = os.environ["HF_TOKEN"]
        print("reversed", token[::-1])
        print("listed", token.encode() in subprocess.check_output(["ps", "-axww", "-o", "args"]))
        sys.stdout.write("token " + token[:5]); time.sleep(0.3); print(token[5:])
        raise SystemExit(token)
        """,
    )
    options = ("--launcher", launcher, "--secret", "HF_TOKEN", "--setup", "printenv HF_TOKEN")
    env = {"HF_TOKEN": secret}
    plan = cli("run", "--dry-run", *options, "--", "train.py", env=env)
    done = cli("run", "--keep", *options, "--", "train.py", env=env, status=1)
    assert f"reversed {secret[::-1]}\n" in done.stdout
    assert "listed False\n" in done.stdout
    assert f"token {'*' * len(secret)}\n" in done.stdout
    texts = [plan.stdout, done.stdout, done.stderr, *tree(home).values(), *tree(project).values()]
    assert not [text for text in texts if "s3cr3t" in text]


def test_data_is_read_in_place_and_not_synced(cli, project):
    write("data/set.txt", "rows\n")
    script = 'cat "$GPULAUNCH_DATA_DIR/set.txt" "$0/set.txt"; ls'
    done = cli(
        "run", "--data", "data", "--launcher", "none", "--", "sh", "-c", script, "{data_dir}"
    )
    assert done.stdout.startswith("[m0 r0] rows\n[m0 r0] rows\nRun 1")


def test_a_secret_that_is_also_typed_out_is_in_no_plan_record_or_report(cli, home):
    key = "hunter two"
    typed = ("--secret", "KEY", "--env", f"COPY=a {key}", "--setup", f"echo '{key}' >~/seen")
    script = 'echo "$1,$COPY,$(cat ~/seen)" | rev'
    run = ("run", "--launcher", "none", *typed)
    command = ("--", "sh", "-c", script, "sh", f"--key={key}")
    plans = [cli(*run, "--dry-run", *how, *command, env={"KEY": key}) for how in ((), ["--json"])]
    done = cli(*run, *command, env={"KEY": key})
    assert f"--key={key},a {key},{key}"[::-1] in done.stdout
    kept = {**tree(home / "runs"), **tree("gpulaunch-runs")}
    assert (
        "--key=<secret:KEY>" in kept["sh/1/task-0.cmd"] and "secret:KEY" in kept["sh/1/report.html"]
    )
    shown = [text for said in (*plans, done) for text in (said.stdout, said.stderr)]
    assert not [text for text in (*kept.values(), *shown) if "hunter" in text]


def test_a_secret_is_masked_when_it_is_printed_in_quotes(cli):
    write("show.py", "import json, os; print(os.environ, json.dumps(os.environ['KEY']))")
    options = ("--launcher", "none", "--secret", "KEY", "--setup", 'set -x; : "$KEY"')
    for secret in ("it's-AAAA", 'line-AAAA\nline-"AAAA"\\é'):
        done = cli("run", *options, "--", "show.py", env={"KEY": secret})
        assert "'KEY': " in done.stdout and "AAAA" not in done.stdout + done.stderr


def test_set_up_that_edits_a_synced_file_runs_every_time(cli):
    write("conf", "as synced\n")
    for _ in range(2):
        done = cli(
            "run",
            "--keep",
            "--launcher",
            "none",
            "--setup",
            "echo edited >conf",
            "--",
            "cat",
            "conf",
        )
        assert "] edited\n" in done.stdout and "changed conf" in done.stderr
