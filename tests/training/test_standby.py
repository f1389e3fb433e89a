"""Which imports may move ahead of a script, how a worker waits with them, and how it exits."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import gpulaunch_training
from support import eventually, write

BOTH = "torch torch._dynamo"
SET = "import os; os.environ['TORCH_LOGS'] = 'all'"


class Shim:
    """Starts the real shim and hook. A small package stands in for torch, which takes seconds."""

    def __init__(self, folder):
        self.logs, self.packages, self.project = (
            folder / name for name in ("logs", "site-packages", "project")
        )
        self.logs.mkdir()
        self.stop_file = folder / "stop"
        write(self.packages / "torch/__init__.py", "import os, helper; os.environ['OWN'] = '1'")
        write(self.packages / "torch/_dynamo.py")
        write(self.packages / "transformers.py", "import tokenizers, torch")
        write(self.packages / "wandb.py", "def init(): pass")
        for name in ("helper", "tokenizers", "comet_ml"):
            write(self.packages / f"{name}.py")
        self.started = []

    def start(self, script, command=("train.py",)):
        write(self.project / "train.py", script)
        env = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": str(self.packages),
            "RANK": "0",
            "GPULAUNCH_RUN_ID": "abc",
            "GPULAUNCH_LOG_DIR": str(self.logs),
            "GPULAUNCH_STOP_FILE": str(self.stop_file),
        }
        shim = [sys.executable, "-m", f"{gpulaunch_training.__name__}.worker"]
        argv = [*shim, sys.executable, *command]
        self.started.append(subprocess.Popen(argv, cwd=self.project, env=env))
        return self.started[-1]

    def read(self, suffix):
        path = self.logs / f"rank-0.{suffix}"
        return path.read_text() if path.exists() else ""


@pytest.fixture
def shim(tmp_path):
    shim = Shim(tmp_path)
    yield shim
    (shim.logs / "standby").unlink(missing_ok=True)
    for process in shim.started:
        process.wait()


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("import argparse, os, torch, torch._dynamo", BOTH),
        ("import torch._dynamo", BOTH),
        ("import sys; sys.path.insert(0, '..'); import torch", "torch"),
        ("import transformers", "torch"),
        ("import wandb, torch, torch._dynamo", BOTH),
        ("import torch, comet_ml, torch._dynamo", BOTH),
        (f"import torch; {SET}; import torch._dynamo", "torch"),
        (f"import torch._dynamo; {SET}", BOTH),
        (f"{SET}; import torch, torch._dynamo", ""),
        ("import os; del os.environ['PATH']; import torch", ""),
        ("import sys; sys.setdlopenflags(257); import torch", ""),
        ("import os; os.putenv('OMP_NUM_THREADS', '4'); import torch", ""),
        ("import ctypes; ctypes.CDLL(None); import torch", ""),
        ("import ctypes, torch; ctypes.CDLL(None); import torch._dynamo", BOTH),
        ("import os; os.mkdir('../site-packages/numpy-2.0.dist-info'); import torch", ""),
        ("import sys; sys.modules['tokenizers'] = None; import torch", ""),
        ("import comet_ml, torch, torch._dynamo", ""),
        ("open('helper.py', 'w').close(); import torch", ""),
        ("import os\nif os.fork(): os.wait()\nelse: import torch", ""),
        ("import json", ""),
    ],
)
def test_only_imports_that_nothing_could_have_changed_may_be_early(shim, script, expected):
    assert shim.start(script).wait() == 0, shim.read("log")
    assert shim.read("imports") == expected


@pytest.mark.parametrize("command", [("train.py", "a b"), ("-m", "train", "a b")])
@pytest.mark.parametrize("imports", [BOTH, ""])
def test_a_released_worker_starts_its_script_as_a_cold_one_does(shim, command, imports):
    script = """
        import sys
        print("torch._dynamo" in sys.modules)
        import os, torch._dynamo, traceback
        print(sys.argv, sys.path, __name__, __file__, sorted(os.environ), traceback.format_stack())
    """
    shim.start(script, command).wait()
    cold = shim.read("log").splitlines()
    for path in shim.logs.iterdir():
        path.unlink()

    write(shim.logs / "standby", imports)
    process = shim.start(script, command)
    eventually((shim.logs / "rank-0.waiting").exists)
    assert shim.read("log") == ""
    (shim.logs / "standby").rename(shim.logs / "released")
    assert process.wait() == 0
    assert shim.read("log").splitlines() == [str(bool(imports)), cold[1]]
    assert shim.read("imports") == BOTH  # For the attempt after this one.


@pytest.mark.parametrize(
    ("script", "is_late"),
    [(f"{SET}; from torch import _dynamo", True), (f"import json, torch; {SET}", False)],
)
def test_a_change_that_the_last_attempt_did_not_show_is_warned_of(shim, script, is_late):
    write(shim.logs / "standby", BOTH)
    process = shim.start(f"{script}; import torch; print(__import__)")
    eventually((shim.logs / "rank-0.waiting").exists)
    (shim.logs / "standby").rename(shim.logs / "released")
    assert process.wait() == 0
    assert shim.read("log").count("torch was imported ahead of it") == is_late
    assert "<built-in function __import__>" in shim.read("log")
    assert shim.read("imports") == ("" if is_late else BOTH)


@pytest.mark.parametrize("imports", [BOTH, ""])
def test_a_worker_whose_standby_file_goes_never_runs_its_script(shim, imports):
    write(shim.logs / "standby", imports)
    process = shim.start("open('ran', 'w')")
    eventually((shim.logs / "rank-0.waiting").exists)
    (shim.logs / "standby").unlink()
    assert process.wait() == os.EX_TEMPFAIL
    assert not Path(shim.project, "ran").exists()


@pytest.mark.parametrize("dynamo", ["raise ImportError", "import torch.cuda"])
def test_a_worker_whose_import_fails_or_starts_cuda_exits_instead_of_waiting(shim, dynamo):
    write(shim.packages / "torch/_dynamo.py", dynamo)
    write(shim.packages / "torch/cuda.py", "def is_initialized(): return True")
    write(shim.logs / "standby", BOTH)
    assert shim.start("open('ran', 'w')").wait() == os.EX_TEMPFAIL
    assert not (shim.logs / "rank-0.waiting").exists()
    assert not Path(shim.project, "ran").exists()


@pytest.mark.parametrize(
    ("is_asked", "left", "is_skipped"),
    [
        (True, "file.close()", True),
        (True, "", False),
        (False, "file.close()", False),
        (True, "file.close(); metrics = Metrics()", False),
        (True, "file.close(); pipe = open(os.pipe()[1], 'w')", False),
    ],
)
def test_only_a_stopped_worker_with_nothing_left_to_write_skips_the_last_collection(
    shim, is_asked, left, is_skipped
):
    script = f"""
        import os
        class Metrics:
            def __del__(self):
                pass
        class Witness:
            __module__ = "torch"  # Its `__del__` is no reason to collect.
            def __del__(self, write=os.write):
                write(1, b"collected")
        witness = Witness()
        file = open("results", "w")
        file.write("buffered")
        {left}
    """
    if is_asked:
        write(shim.stop_file)
    assert shim.start(script).wait() == 0
    assert shim.read("log") == ("" if is_skipped else "collected")
    assert (shim.project / "results").read_text() == "buffered"
