"""`job.call`: a function on every rank."""

import os
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import gpulaunch
from support import eventually, processes_with, tool, unique_sleep, write


@pytest.fixture
def job(project):
    return gpulaunch.make_job("calls", num_tasks=2)


def test_a_closure_runs_on_every_rank_with_its_variables_and_secrets(
    job, home, monkeypatch, capsys
):
    monkeypatch.setenv("TOKEN", "hunter2")
    offset = 10

    def work(a, b):
        print("token", os.environ["TOKEN"])
        names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "COLOUR", "TOKEN")
        return offset + a + b, *(os.environ[name] for name in names)

    options = {"env": {"COLOUR": "it's red"}, "secret": ["TOKEN"], "stream_output": True}
    assert job.call(work, [1], {"b": 2}, **options) == [
        (13, rank, "0", "2", "127.0.0.1", "it's red", "hunter2") for rank in "01"
    ]
    shown = capsys.readouterr().out
    assert "[m1 r1] token" in shown and "hunter2" not in shown
    assert not list(home.rglob("call.pickle"))


def test_the_project_can_be_imported_and_does_not_hide_the_standard_library(job):
    def litter():
        for name in ("token", "json", "pickle"):
            Path(f"{name}.py").write_text("raise SystemExit('the project was imported')")
        Path("own.py").write_text("VALUE = 7")

    job.call(litter)
    assert job.call(lambda: __import__("own").VALUE) == [7, 7]


@pytest.mark.full
def test_results_are_in_rank_order_beyond_ten_ranks(job, mpirun):
    ranks = job.call(lambda: int(os.environ["RANK"]), launcher="mpirun", nproc_per_node=6)
    assert ranks == list(range(12))


def test_an_exception_is_raised_as_itself_with_its_traceback(job, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    sleep = unique_sleep()

    class Diverged(ArithmeticError):
        pass

    def work():
        if os.environ["RANK"] == "0":
            os.system(sleep)
        raise Diverged("loss is nan", os.environ["TOKEN"])  # the line that failed

    with pytest.raises(Diverged, match="loss is nan") as caught:
        job.call(work, secret=["TOKEN"])
    [note] = caught.value.__notes__
    assert "rank 1" in note and "in work" in note and "# the line that failed" in note
    assert note in "".join(traceback.format_exception(caught.value))
    files = [path for path in Path("gpulaunch-runs").rglob("*") if path.is_file()]
    assert "hunter2" not in note and not any(b"hunter2" in path.read_bytes() for path in files)
    assert not processes_with(sleep)


@pytest.mark.parametrize(
    ("work", "error", "message"),
    [
        (lambda: sys.exit(3), gpulaunch.CommandError, "SystemExit: 3"),
        (lambda: sys.exit(0), gpulaunch.CommandError, "rank 0 exited before"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), gpulaunch.CommandError, "SIGKILL"),
        (lambda: threading.Lock(), TypeError, "cannot pickle"),
        (
            lambda: exec("raise OSError(threading.Lock())", {"threading": threading}),
            gpulaunch.CommandError,
            "OSError: <unlocked",
        ),
    ],
)
@pytest.mark.full
def test_other_endings_say_what_happened(project, work, error, message):
    with pytest.raises(error, match=message):
        gpulaunch.make_job("calls").call(work)


@pytest.mark.parametrize(
    ("fail", "error"),
    [(lambda: 1 / 0, ZeroDivisionError), (lambda: os._exit(9), gpulaunch.CommandError)],
)
@pytest.mark.full
def test_the_rank_that_failed_first_is_blamed_and_not_its_peer(job, project, fail, error):
    def lose_peer(*_):
        raise RuntimeError("Connection closed by peer")

    def work():
        if os.environ["RANK"] == "0":
            signal.signal(signal.SIGTERM, lose_peer)
            (project / "began").touch()
            time.sleep(900)
        while not (project / "began").exists():
            time.sleep(0.02)
        fail()

    with pytest.raises(error, match="rank 1"):
        job.call(work)
    assert "closed by peer" in next(project.rglob("*rank-0.log")).read_text()


def test_what_cannot_be_called_or_sent_is_refused_before_a_run(job):
    lock = threading.Lock()
    with pytest.raises(gpulaunch.UsageError, match=r"cannot be sent.*lock"):
        job.call(lambda: lock)
    with pytest.raises(gpulaunch.UsageError, match="expected a function"):
        job.call("train.py")
    with pytest.raises(gpulaunch.UsageError, match="tuple or a list"):
        job.call(print, "text")
    with pytest.raises(TypeError, match="'envs'"):
        job.call(print, envs={})
    assert not Path("gpulaunch-runs").exists()


def test_the_callers_modules_reach_hosts_that_have_only_python(bed, tmp_path):
    bed.boot(2)
    source = tmp_path / "source"
    write(source / "shapes/__init__.py", "import gpulaunch\nfrom .square import Square")
    write(source / "shapes/unit.txt", "cm")
    write(source / "shapes/.env", "KEY=1")
    write(source / "shapes/keys.json", "{}")
    write(source / "shapes/.gitignore", "keys.json")
    write(
        source / "shapes/square.py",
        """
        import os
        class Square:
            def measure(self):
                import late
                here = os.path.dirname(__file__)
                self.area = late.AREA, open(f"{here}/unit.txt").read()
                self.files = sorted(set(os.listdir(here)) - {"__pycache__"})
                return self
        """,
    )
    write(source / "late.py", "AREA = 4")
    write(source / "later/on.py", "WORD = 'inside'")
    write(source / "unused.py")
    script = write(
        source / "main.py",
        f"""
        import importlib.util, socket, gpulaunch, shapes

        def work(square):
            from later import on
            unused = importlib.util.find_spec("unused")
            return socket.gethostname(), square.measure(), on.WORD, unused

        job = gpulaunch.make_job("calls", hosts={str(bed.hosts_file())!r})
        job.run("{sys.executable} -m venv --without-pip bare")
        for host, square, *rest in job.call(work, [shapes.Square()], venv="bare"):
            print(host, type(square) is shapes.Square, *square.area, *rest, *square.files)
        """,
    )
    assert subprocess.check_output([sys.executable, script], text=True).splitlines() == [
        f"{host} True 4 cm inside None __init__.py square.py unit.txt" for host in ("h1", "h2")
    ]


def test_another_python_version_is_a_clear_error(project):
    job = gpulaunch.make_job("calls")
    with pytest.raises(
        gpulaunch.UsageError, match=r"from Python 3\.1\d, and rank 0 has Python 3\.8"
    ):
        job.call(lambda: 1, env={"PATH": f"{tool('python38')}/bin:$PATH"})


@pytest.mark.full
def test_a_machine_that_replaces_a_lost_one_gets_the_function_too(job, cli, project):
    def work():
        attempt = os.environ["GPULAUNCH_ATTEMPT"]
        if attempt == "0":
            (project / f"began-{os.environ['RANK']}").touch()
            time.sleep(900)
        return attempt, os.environ["RANK"]

    tasks = list(job.tasks)
    job.run("X=kept")
    with ThreadPoolExecutor() as pool:
        results = pool.submit(job.call, work)
        eventually(lambda: len(list(project.glob("began-*"))) == 2 or results.done())
        cli("preempt", "calls", "--machine", 1, "--no-notice", "--yes")
        assert results.result() == [("1", "0"), ("1", "1")]
    assert job.tasks == tasks and job.run("echo $X") == ["kept\n", "\n"]
    assert job.call(lambda: os.environ["RANK"]) == ["0", "1"]


def test_tasks_follow_their_machines_when_a_run_goes_on_with_fewer(project, cli):
    job = gpulaunch.make_job("calls", num_tasks=3)
    first, _, last = job.tasks
    last.write("mark", "last")
    text = f'[ "$GPULAUNCH_ATTEMPT" != 0 ] || {{ touch "{project}/began-$RANK"; sleep 900; }}'
    # The replacement never finishes its set-up, so the run stays small.
    setup = f'[ ! -e "{project}/began-0" ] || sleep 900'
    run = job.launch(["bash", "-c", text], launcher="none", setup=setup, min_machines=2)
    eventually(lambda: len(list(project.glob("began-*"))) == 3)
    cli("preempt", "calls", "--machine", 1, "--no-notice", "--yes")
    run.wait()
    assert job.tasks[:2] == [first, last] and (last.index, last.name) == (1, "1.calls")
    assert last.read("mark") == "last" and set(job.run("echo a")) == {"a\n"}


@pytest.mark.full
def test_an_interrupt_cancels_the_run(job, cli):
    sleep = unique_sleep()
    cli.program = [sys.executable, "-c"]
    caller = cli.start(
        f"import os, gpulaunch\ngpulaunch.get_job('calls').call(os.system, [{sleep[::-1]!r}[::-1]])"
    )
    eventually(lambda: processes_with(sleep))
    caller.send_signal(signal.SIGINT)
    assert "KeyboardInterrupt" in caller.communicate()[1]
    assert not processes_with(sleep)
