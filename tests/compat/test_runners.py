"""HorovodRunner and horovod.spark.run."""

import inspect
import io
import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpulaunch
from gpulaunch.compat import horovod, sparkdl
from support import eventually, processes_with, unique_sleep, write


@pytest.fixture(autouse=True)
def no_lasting_aliases(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))


def test_the_signatures_are_the_originals():
    runner = sparkdl.HorovodRunner
    assert str(inspect.signature(runner)) == "(*, np, driver_log_verbosity='log_callback_only')"
    assert str(inspect.signature(runner.run)) == "(self, main, **kwargs)"
    assert " ".join(inspect.signature(horovod.spark.run).parameters) == (
        "fn args kwargs num_proc start_timeout use_mpi use_gloo extra_mpi_args env stdout stderr "
        "verbose nics prefix_output_with_timestamp executable"
    )
    for wrong in ({"np": "2"}, {"np": 2, "driver_log_verbosity": "some"}):
        with pytest.raises(ValueError):
            runner(**wrong)


def test_minus_one_runs_in_this_process(capsys):
    seen = []

    def main(value):
        seen.append((value, os.environ["RANK"], os.environ["WORLD_SIZE"]))
        sparkdl.horovod.log_to_driver("here")
        return 42

    assert sparkdl.HorovodRunner(np=-1).run(main, value=1) == 42
    assert seen == [(1, "0", "1")] and "RANK" not in os.environ
    assert capsys.readouterr().out == "here\n"


@pytest.mark.parametrize(
    ("np", "verbosity", "is_noisy"),
    [(2, "log_callback_only", False), (2, "all", True), (-2, "log_callback_only", True)],
)
def test_rank_0s_result_comes_back_and_output_is_shown_as_asked(np, verbosity, is_noisy, capsys):
    seen = []

    def main():
        from sparkdl.horovod import log_to_driver

        seen.append(1)
        print("noise")
        if os.environ["RANK"] == "1":
            print("\r50%", end="")
            log_to_driver('two "lines"\n' + "x" * 5000)
            return sys.stdout  # It cannot be pickled, and need not be.
        return os.getcwd(), os.environ["WORLD_SIZE"], os.environ["HOME"]

    result = sparkdl.HorovodRunner(np=np, driver_log_verbosity=verbosity).run(main)
    assert result == (os.getcwd(), "2", os.environ["HOME"]) and not seen
    shown, said = capsys.readouterr()
    assert f'two "lines"\n{"x" * 3988}\n' in shown and ("[r1] noise" in shown) == is_noisy
    assert "noise" in Path(said.split(" are in ")[1].strip(), "rank-1.log").read_text()


def test_spark_run_returns_every_ranks_result():
    def main(a, b):
        print("hello")
        return a + b + int(os.environ["LOCAL_RANK"]), os.environ["X"]

    out = io.StringIO()
    options = {"env": {"X": "y"}, "stdout": out, "prefix_output_with_timestamp": True}
    assert horovod.spark.run(main, (1,), {"b": 9}, 3, **options) == [(n, "y") for n in (10, 11, 12)]
    assert re.search(r"\d\d:\d\d:\d\d \d{4} \[r2\] hello", out.getvalue())


def test_horovod_run_needs_a_job_for_other_hosts():
    def main(word):
        return [word, *(os.environ[f"HOROVOD_{name}"] for name in ("RANK", "SIZE", "CROSS_RANK"))]

    results = horovod.run(main, ["x"], np=2, hosts="localhost:2", use_gloo=True)
    assert results == [["x", "0", "2", "0"], ["x", "1", "2", "0"]]
    with pytest.raises(gpulaunch.UsageError, match="GPULAUNCH_JOB=pool"):
        horovod.run(main, ["x"], num_proc=2, hosts="a:1,b:1")


def test_a_real_horovod_serves_what_is_not_provided(script, project):
    """This one has the real one's layout, and finds no other worker, as under torchrun."""
    basics = (
        "class HorovodBasics:\n    def init(self, comm=None): pass\n    def size(self): return 1"
    )
    binding = """
        from horovod.common.basics import HorovodBasics
        from horovod.common.exceptions import HorovodVersionMismatchError
        from horovod.common.exceptions import get_version_mismatch_message
        init, maker = HorovodBasics().init, "real"
        """
    for name in ("", "common/", "torch/"):
        write(f"site-packages/horovod/{name}__init__.py", "raise SystemExit('not to be loaded')")
    write("site-packages/horovod/common/basics.py", basics)
    write("site-packages/horovod/tensorflow/__init__.py", textwrap.dedent(binding))
    write("site-packages/horovod/tensorflow/keras.py", "from horovod.tensorflow import *")
    write("site-packages/keras-3.dist-info/METADATA", "Name: keras\nVersion: 3.1")
    text = """
        import pytest, sparkdl

        def main(has_keras_2):
            if has_keras_2:
                os.environ["TF_USE_LEGACY_KERAS"] = "1"
                import horovod.tensorflow.keras as hvd
            else:
                import horovod.tensorflow as hvd
            with pytest.raises(RuntimeError, match=r"1 of the 2 workers\\s+It needs mpirun"):
                hvd.init()
            return hvd.maker

        print([sparkdl.HorovodRunner(np=2).run(main, has_keras_2=old) for old in (True, False)])
        """
    done = script(text, env={"PYTHONPATH": str(project / "site-packages")})
    assert done.stdout == "['real', 'real']\n"


@pytest.mark.parametrize(
    ("fail", "error", "message"),
    [
        (lambda: {}["key"], KeyError, "key"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "rank 1 was killed"),
    ],
)
def test_one_failure_ends_all(fail, error, message):
    sleep = unique_sleep()

    def main():
        if os.environ["RANK"] == "0":
            os.system(f"{sleep} & touch began; wait")
        while not os.path.exists("began"):
            os.system("sleep 0.02")
        fail()

    with pytest.raises(error, match=message):
        horovod.spark.run(main, num_proc=2)
    eventually(lambda: not processes_with(sleep))


def test_workers_do_not_outlive_a_caller_that_is_killed(cli):
    sleep = unique_sleep()
    write(
        "main.py", f"import os, horovod.spark\nhorovod.spark.run(os.system, [{sleep!r}], {{}}, 1)"
    )
    caller = cli.start("python", "main.py")
    eventually(lambda: processes_with(sleep))
    caller.kill()
    eventually(lambda: not processes_with(sleep))


@pytest.mark.full
def test_the_job_in_the_variable_gives_exactly_the_processes_asked_for(bed, monkeypatch, mpirun):
    bed.boot(3)
    hosts = write("hosts.txt", "h1 slots=2\nh2 slots=2\nh3 slots=2")
    gpulaunch.make_job("pool", hosts=hosts).run(f"source {sys.prefix}/bin/activate")
    write(Path(os.environ["GPULAUNCH_HOME"], "config.yaml"), "launcher: mpirun")
    monkeypatch.setenv("GPULAUNCH_JOB", "pool")

    def place():
        names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        return " ".join([os.uname().nodename, *(os.environ[name] for name in names)])

    assert horovod.spark.run(place, num_proc=3) == ["h1 0 3 0 2", "h1 1 3 1 2", "h2 2 3 0 1"]
    assert sparkdl.HorovodRunner(np=0).run(place) == "h1 0 6 0 2"
    assert sparkdl.HorovodRunner(np=-2).run(place) == f"{os.uname().nodename} 0 2 0 2"
    with pytest.raises(gpulaunch.UsageError, match="has 6 slot"):
        sparkdl.HorovodRunner(np=7).run(place)


@pytest.mark.full
def test_an_elastic_call_goes_on_without_a_lost_host(bed, monkeypatch):
    hosts = bed.boot(3)
    gpulaunch.make_job("pool", hosts=bed.hosts_file()).run(f"source {sys.prefix}/bin/activate")
    monkeypatch.setenv("GPULAUNCH_JOB", "pool")
    monkeypatch.setenv("GPULAUNCH_RECONNECT_TIMEOUT", "1")
    monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "8")

    def main():
        if os.environ["WORLD_SIZE"] == "3":
            os.system("touch ~/began; sleep 900")
        return os.uname().nodename

    with ThreadPoolExecutor() as pool:
        results = pool.submit(horovod.spark.run_elastic, main, num_proc=3, min_np=2)
        eventually(lambda: all((host.home / "began").exists() for host in hosts) or results.done())
        hosts[2].kill()
        # Each try to reach it then fails at once, and need not time out.
        subprocess.run(["ip", "route", "add", "unreachable", hosts[2].address], check=True)
        assert results.result() == ["h1", "h2"]


def test_a_model_is_trained_on_hosts_and_comes_back(bed, cli, project):
    bed.boot(2)
    shutil.copytree(Path(__file__).with_name("scripts"), project / "code")
    gpulaunch.make_job("pool", hosts=bed.hosts_file()).run(f"source {sys.prefix}/bin/activate")
    done = cli("python", "code/run_horovod.py", env={"GPULAUNCH_JOB": "pool"})
    assert done.stdout == "trained on 2\n3.000 -2.000\n"


@pytest.mark.parametrize(
    "line",
    [
        "import horovod.tensorflow.keras",
        "from horovod import mxnet",
        "import horovod.spark.torch",
        "from sparkdl.horovod.tensorflow.keras import LogCallback",
    ],
)
def test_what_is_not_provided_says_so(script, line):
    assert "gpulaunch does not provide" in script(line, status=1).stderr


def test_a_dry_run_calls_nothing(script):
    text = "import sparkdl\nsparkdl.HorovodRunner(np=-1).run(os.mkdir, path='made')"
    assert "call mkdir on 1 process" in script(text, "--dry-run").stdout
    assert not os.path.exists("made")
