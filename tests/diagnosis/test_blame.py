"""The script is blamed only for its own errors."""

from dataclasses import replace
from pathlib import Path

from gpulaunch.diagnosis import exceptions, signatures, unsent
from gpulaunch.diagnosis.cause import Cause
from gpulaunch.diagnosis.exceptions import SCRIPT_HINT
from gpulaunch.remote.selection import select
from gpulaunch.runs.record import RunRecord
from gpulaunch.runs.snapshot import Snapshot
from gpulaunch.spec.command import Command
from gpulaunch.spec.run import RunSpec
from support import write


def hint(error, file="/m/workdir/train.py"):
    log = f'Traceback (most recent call last):\n  File "{file}", line 9, in f\n{error}\n'
    return exceptions.hint(signatures.read(log.encode()))


def record_of(project, **spec):
    spec = RunSpec("job", Command.parse(["src/t.py"]), workdir=str(project), **spec)
    return RunRecord("job", 1, spec, "out", ["/m/workdir"], 1, "token", False, float("inf"))


def test_what_the_machine_lacks_or_refuses_is_not_the_scripts_error():
    for error, advice in {
        "ZeroDivisionError: division by zero": SCRIPT_HINT,
        "KeyError: 'loss'": SCRIPT_HINT,
        "KeyError: 'HF_TOKEN'": "--secret",
        "OSError: [Errno 24] Too many open files": "ulimit -Hn",
        "RuntimeError: received 0 items of ancdata": "ulimit -Hn",
        "PermissionError: [Errno 13] Permission denied: '/data'": "permissions",
        "FileNotFoundError: [Errno 2] No such file or directory: 'x'": "no such file",
        "urllib.error.URLError: <urlopen error [Errno -3] Temporary failure>": "connection failed",
        "AssertionError: Torch not compiled with CUDA enabled": "doctor",
        "RuntimeError: CUDA error: invalid device ordinal": "LOCAL_RANK",
        "RuntimeError: CUDA error: device-side assert triggered": "CUDA_LAUNCH_BLOCKING",
        "subprocess.CalledProcessError: Command '['git', 'describe']' returned": "GIT_COMMIT",
    }.items():
        assert advice in hint(error), error
    assert "inside transformers." in hint("ValueError: x", "/v/site-packages/transformers/a/b.py")
    assert "inside gpulaunch_training." in hint("ValueError: x", "/library/gpulaunch_training/a.py")


def test_a_script_that_fails_only_after_a_loss_is_not_blamed(project):
    cause = Cause("exception", "failed", SCRIPT_HINT)
    restarted = replace(record_of(project), attempts=2)
    recovered = replace(restarted, incidents=[{"kind": "notice", "attempt": 0}])
    assert "may come from the restart" in exceptions.after_loss(recovered, cause).hint
    assert exceptions.after_loss(restarted, cause) == cause
    assert exceptions.after_loss(replace(recovered, newest_generation="1"), cause) == cause


def test_a_file_that_git_ignores_is_named_as_not_sent(cli, project, git):
    write("train.py", "import os; open(os.path.join(os.path.dirname(__file__), 'data/train.bin'))")
    write("data/train.bin")
    write(".gitignore", "*.bin\n")
    git("init")
    said = cli("run", "--launcher", "none", "--", "train.py", status=1).stderr
    assert f"{project}/data/train.bin exists on this computer, but was not sent, since git" in said
    assert "error of the script" not in said


def test_each_reason_for_which_a_file_is_not_sent(project, tmp_path):
    for name in ("a.bin", "big/a", "set/a", "src/data/__init__.py", "sent.txt", "../shared/a"):
        write(name)
    write(".gitignore", "*.bin\ndata/\n")
    write(".gpulaunchignore", "big/\n")
    Path("link").symlink_to(tmp_path / "shared")
    record = record_of(project, data=str(project / "set"))
    Snapshot(record).take(select(project, 10**9, [project / "set"]))
    missing = "FileNotFoundError: [Errno 2] No such file or directory: {!r}".format
    for error, reason in {
        missing("./a.bin"): "git ignores it",
        "FileNotFoundError: a.bin not found.": "git ignores it",
        "ModuleNotFoundError: No module named 'data'": "git ignores it",
        missing("big/a"): ".gpulaunchignore lists it",
        missing("set/a"): "{data_dir}",
        missing("link/a"): "behind a link",
        missing("../shared/a"): "their own files",
        missing(f"{project}/sent.txt"): "their own files",
        missing("sent.txt"): "unchanged",
        missing("nowhere"): "unchanged",
        "ValueError: 'a.bin' is too short": "unchanged",
    }.items():
        cause = Cause("exception", "failed", "unchanged", said=error)
        assert reason in unsent.explain(record, cause).hint, error
