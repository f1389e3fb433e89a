"""Bad input gets one clear message and exit status 2, and nothing is created."""

import os
import shlex

import pytest

from support import write


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("frobnicate", "No such command"),
        ("run", "no command to run"),
        ("run train.py", "gpulaunch run -- train.py"),
        ("run train.py --lr 1", "goes after a --"),
        ("run absent.yaml", "cannot read absent.yaml"),
        ("run -- absent.py", "there is no absent.py"),
        ("run -- ../train.py", "outside the synced folder"),
        ("run -- ignored.py", "would not be sent"),
        ("run -- ./notes", "chmod +x"),
        ("run -- no-such-program", "no program called no-such-program"),
        ("run -- --machines 2 train.py", "go before the --"),
        ("run -- A=1 train.py", "--env A=VALUE"),
        ("run -- mpirun train.py", "--launcher none"),
        ("run -- python -m", "names no script"),
        ("run -- train.py {data_dir}", "no --data"),
        ("run --machines 0 -- train.py", "--machines: expected a whole number"),
        ("run --machines 4:2 -- train.py", "smaller number first"),
        ("run --cloud moon -- train.py", "--cloud: expected one of"),
        ("run --launcher none --nproc-per-node 2 -- train.py", "once a machine"),
        ("run --name ../x -- train.py", "cannot be a name"),
        ("run --env FOO.BAR=1 -- train.py", "'FOO.BAR' cannot be the name"),
        ("run --env FOO -- train.py", "NAME=VALUE"),
        ("run --env RANK=1 -- train.py", "set by gpulaunch"),
        ("run --secret NOT_EXPORTED -- train.py", "NOT_EXPORTED is not set"),
        ("run --secret TOKEN=hunter2 -- train.py", "only the name"),
        ("run --workdir absent -- train.py", "does not exist"),
        ("run --data gs://bucket -- train.py", "s3://, oss:// or https://"),
        ("run --output . -- train.py", "not empty"),
        ("run --output notes/out -- train.py", "cannot write results"),
        ("run --sync-limit 10B -- train.py", "The largest entries"),
        ("run --resume --fresh -- train.py", "exclude each other"),
        ("imagenet -- --evaluate", "no checkpoint to score"),
        ("run -- /absent/train.py", "there is no /absent/train.py"),
        ("imagenet --data .", "train"),
        ("imagenet --data . --synthetic-data", "exclude each other"),
        ("imagenet --arch vgg", "vgg"),
        ("imagenet --epochs 0", "--epochs"),
        ("imagenet --schedule fast", "16-machines"),
        ("imagenet -- --no-such-option", "--no-such-option"),
        ("up 'a b'", "cannot be a name"),
        *(
            (f"{verb} absent", "no job called absent")
            for verb in ("status", "logs", "cancel", "down")
        ),
        ("exec absent -- true", "no job called absent"),
        ("cp a b", "exactly one"),
    ],
)
def test_refusal(cli, home, line, message):
    for name in ("train.py", "ignored.py", "notes"):
        write(name, "print('some text')")
    write(".gitignore", "ignored.py")
    before = sorted(os.listdir())
    done = cli(*shlex.split(line), status=2)
    assert done.stderr.startswith("error: ") and done.stderr.count("error:") == 1
    assert message in done.stderr
    assert "hunter2" not in done.stderr
    assert done.stdout == ""
    assert not home.exists() and sorted(os.listdir()) == before


def test_a_script_elsewhere_in_this_computers_home_is_refused_for_a_stock_image(cli, tmp_path):
    run = ("run", "--cloud", "aws", "--region", "us-east-1", "--dry-run", "--")
    env = {"HOME": str(tmp_path / "me")}
    assert "outside the synced" in cli(*run, tmp_path / "me/train.py", env=env, status=2).stderr
    cli(*run, "/opt/train.py", env=env)
