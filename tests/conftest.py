import contextlib
import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from gpulaunch.cluster import machines
from gpulaunch.common import probe
from gpulaunch.runs import handle
from gpulaunch.runs import record as records
from speedups import forking
from speedups.fork_server import share_aws_models
from support import CLOUDS, Cli, require
from testbed import Bed, why_not
from testbed.aliyun import SimulatedAliyun
from testbed.aws import SimulatedAws
from testbed.cloud import why_no_cloud

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--true-starts",
        action="store_true",
        help="start each gpulaunch command as a new Python, and not as a fork (tests/speedups)",
    )


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """All that is imported here stays, so the garbage collector need not go through it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Leave to --full the GPU's tests, the cases outside a `sample`, and a test's second cloud."""
    pairs = {}
    for item in items:
        callspec = getattr(item, "callspec", None)
        sample = item.get_closest_marker("sample")
        is_left_out = sample and not any(word in callspec.id for word in sample.args)
        if is_left_out or item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.full)
        cloud = callspec and next((c for c in CLOUDS if c in callspec.id.split("-")), None)
        if cloud and not item.get_closest_marker("each_cloud"):
            pairs.setdefault(item.nodeid.replace(cloud, ""), {})[cloud] = item
    for pair in pairs.values():
        usual = [item for item in pair.values() if not item.get_closest_marker("full")]
        if len(usual) > 1 and {"cloud", "make_job"} & set(usual[0].fixturenames):
            default = _default_cloud(usual[0])
            for cloud, item in pair.items():
                if cloud != default:
                    item.add_marker(pytest.mark.full)


def _default_cloud(item):
    mark = item.get_closest_marker("default_cloud")
    if mark is None or mark.args[0] not in CLOUDS:
        raise pytest.UsageError(
            f"{item.nodeid} runs on every simulated cloud. Mark it `default_cloud(NAME)`, "
            f"with one of {', '.join(CLOUDS)}, or `each_cloud`, or `full`."
        )
    return mark.args[0]


def pytest_terminal_summary(terminalreporter):
    """Show what tests have timed with `record_property("timed", line)`."""
    for report in terminalreporter.stats.get("passed", []):
        if lines := [line for name, line in report.user_properties if name == "timed"]:
            terminalreporter.section(report.nodeid)
            terminalreporter.line("\n".join(lines))


@pytest.fixture(scope="session", autouse=True)
def speedups(request):
    # For quick_torch_import.py. Local machines inherit few variables, but all that start so.
    os.environ["LC_GPULAUNCH_TESTS"] = "1"
    if sys.platform != "linux" or request.config.getoption("--true-starts"):
        yield
    else:
        with forking.installed():
            yield


@pytest.fixture
def home(request, tmp_path, monkeypatch):
    """A GPULAUNCH_HOME of the test's own, with an awkward name. Its jobs are released after."""
    needs_gpu = request.node.get_closest_marker("gpu")
    if needs_gpu and not probe.gpu_count():
        pytest.skip("needs an NVIDIA GPU")
    path = tmp_path / "My Drive's $HOME"
    for name in list(os.environ):
        if name.startswith(("GPULAUNCH_", "AWS_", "ALIYUN_", "ALIBABA", "ALICLOUD_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GPULAUNCH_HOME", str(path))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0" if needs_gpu else "")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_ENDPOINT_URL", "http://127.0.0.1:9")  # Until a simulation takes over.
    # No test may find the credentials of whoever runs it.
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "ALIBABA_CLOUD_CONFIG_FILE"):
        monkeypatch.setenv(name, str(tmp_path / "no-credentials"))
    yield path
    release_all()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, home):
    """Each kind of device in turn, as what local machines have."""
    return request.param


def release_all():
    for name in records.run_names():
        handle.cancel_live(name)
    for conns in machines.every_job().values():
        machines.release(conns, forget=True)


@pytest.fixture
def bed(project, tmp_path, monkeypatch):
    """A network with no hosts yet, on which the test is the laptop."""
    require(not why_not(), why_not())
    with Bed(tmp_path / "bed") as bed:
        monkeypatch.setenv("PATH", f"{bed.bin}:{os.environ['PATH']}")
        monkeypatch.delenv("SSH_AUTH_SOCK", raising=False)
        yield bed
        monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "3")
        release_all()


@pytest.fixture
def simulate(bed, home, monkeypatch):
    """`with simulate(SimulatedAws) as cloud`: the SDK leads there. Jobs are released after."""
    require(not why_no_cloud(), why_no_cloud())
    share_aws_models()

    @contextlib.contextmanager
    def running(kind):
        with kind(bed) as cloud:
            for name, value in cloud.env.items():
                monkeypatch.setenv(name, value)
            monkeypatch.setenv("GPULAUNCH_SETTLE_TIMEOUT", "3")
            monkeypatch.setenv("GPULAUNCH_CAPACITY_PAUSE", "1")
            # Its machines have no GPUs, unless a test calls testbed.cloud.gpus.install.
            monkeypatch.setenv("GPULAUNCH_ALLOW_MISSING_GPUS", "yes")
            yield cloud
            cloud.before_call.clear()
            cloud.after_call.clear()
            cloud.mend()
            cloud.hurry()
            monkeypatch.setenv("GPULAUNCH_NETWORK_TIMEOUT", "3")
            try:
                release_all()
            finally:  # Later clean-ups must not ask a cloud that has closed.
                shutil.rmtree(home / cloud.name, ignore_errors=True)
        assert not cloud.problems(), "\n".join(cloud.problems())

    return running


@pytest.fixture
def aws(simulate):
    with simulate(SimulatedAws) as cloud:
        yield cloud
        cloud.policy = None


@pytest.fixture(params=CLOUDS)
def cloud(request):
    """Each simulated cloud in turn."""
    return request.getfixturevalue(request.param)


@pytest.fixture
def aliyun(simulate):
    with simulate(SimulatedAliyun) as cloud:
        yield cloud


@pytest.fixture
def project(tmp_path, monkeypatch, home):
    """An empty folder to work in."""
    path = tmp_path / "my project"
    path.mkdir()
    monkeypatch.chdir(path)
    return path


@pytest.fixture
def cli(project):
    runner = Cli([str(Path(sys.executable).with_name("gpulaunch"))])
    yield runner
    for process in runner.started:
        process.kill()
        process.communicate()


@pytest.fixture
def git(project, monkeypatch):
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)

    def run(*arguments, cwd=project):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        local = ["-c", "protocol.file.allow=always"]
        subprocess.run(["git", *who, *local, *arguments], cwd=cwd, check=True, capture_output=True)

    return run


@pytest.fixture
def mpirun():
    require(shutil.which("mpirun"), "needs Open MPI")
