"""Logs, the live view in a real terminal, and the report."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
from html.parser import HTMLParser
from pathlib import Path

import pytest
from diagnosis.test_doctor import SMI

from gpulaunch.report import curves
from gpulaunch.runs.record import latest_run
from support import eventually, require, write

RUN = ("run", "--launcher", "none")
TALKER = """
    import os, time
    for n in range(200):
        print(f"line {n} of rank {os.environ['RANK']}", "wide " * 30 * (n % 50 == 7))
    print("\\x1b[2J\\x1b]0;title\\x07[bold]markup[/bold] 漢字")
    while not os.path.exists(os.environ["GO"]):
        time.sleep(0.1)
"""


@pytest.fixture
def terminal(cli):
    """Runs gpulaunch in tmux. What it returns reads the screen."""
    require(shutil.which("tmux"), "needs tmux")
    with tempfile.TemporaryDirectory() as folder:
        tmux = ["tmux", "-u", "-f", "/dev/null", "-S", f"{folder}/socket"]

        def start(columns, *arguments, before=""):
            command = f"{before} {shlex.join([*cli.program, *map(str, arguments)])}"
            size = ["-x", str(columns), "-y", "24"]
            subprocess.run([*tmux, "new", "-d", *size, f"{command}; echo ENDED; cat"], check=True)
            return lambda *options: subprocess.check_output(
                [*tmux, "capture-pane", "-p", *options], text=True
            )

        yield start
        subprocess.run([*tmux, "kill-server"])


def showing(screen, pattern, *options):
    return eventually(lambda: re.search(pattern, text := screen(*options), re.DOTALL) and text)


@pytest.mark.parametrize(
    ("machines", "columns"), [(2, 80), (12, 200), pytest.param(64, 80, marks=pytest.mark.full)]
)
@pytest.mark.sample("2-80")
def test_the_table_stays_above_the_logs_and_no_line_is_lost(terminal, tmp_path, machines, columns):
    write("train.py", TALKER)
    options = ("--machines", machines, "--env", f"GO={tmp_path}/go")
    screen = terminal(columns, *RUN, *options, "--", "train.py")
    row = r"0 +training +\\x1b\]0;title\\x07\[bold\]markup\[/bold\] 漢字\n"
    top = r"^train run 1  running[^\n]*\nboot [\d.]+ s > set-up [^\n]* > training [^\n]*\nMACHINE"
    shown = showing(screen, rf"{top}[^\n]*\n{row}.*\n-{{79,}}\n.*\[m\d+ r\d+\] ")
    assert (f"others   {machines - 6} training" in shown) == (machines > 2)
    showing(screen, r"\x1b\[32mtraining", "-e")
    (tmp_path / "go").touch()
    history = showing(screen, "ENDED", "-J", "-S", "-")
    assert "MACHINE" not in history
    if machines == 2:
        for rank in range(2):
            numbers = re.findall(rf"^\[m\d r\d\] line (\d+) of rank {rank}", history, re.MULTILINE)
            assert numbers == list(map(str, range(200)))


@pytest.mark.full
def test_a_rented_machine_short_of_a_gpu_is_replaced_and_use_and_cost_are_shown(aws, cli):
    def mend_the_second(call):
        if call.action == "RunInstances" and aws.living():
            aws.programs["nvidia-smi"] = SMI

    aws.programs["nvidia-smi"] = SMI.replace("echo 0 1)", "echo 0)")
    aws.before_call.append(mend_the_second)
    where = ("--cloud", "aws", "--instance-type", aws.small, "--yes", "--name", "job")
    cli(*RUN, *where, "--detach", "--", "sleep", 600)
    eventually(lambda: latest_run("job").files.gpus.exists(), 180)
    watching = cli.start("status", "job", "--watch")
    title, _, _, row = (watching.stdout.readline() for _ in range(4))
    assert re.search(r"cost \$[\d.]+ at \$[\d.]+/h", title)
    assert row.split() == ["0", "training", "90%", "2/171", "GB"]
    record = latest_run("job")
    assert [incident["kind"] for incident in record.incidents] == ["fault"]
    assert (
        [instance.id for instance in aws.living()]
        == record.active_ids
        != [record.incidents[0]["id"]]
    )
    cli("cancel", "job")
    page = Page(record.outputs.report).text
    assert "Compute only" in page and "the run was cancelled" in page
    assert cli.json("why", "job")["earlier"] == []


def test_status_watches_without_colour_and_in_a_pipe(terminal, cli, tmp_path):
    write("train.py", TALKER)
    cli(*RUN, "--machines", 2, "--env", f"GO={tmp_path}/go", "--detach", "--", "train.py")
    screen = terminal(80, "status", "train", "--watch", before="NO_COLOR=1")
    piped = cli.start("status", "train", "--watch")
    assert "\x1b" not in showing(screen, "1 +training .*markup", "-e")
    assert piped.stdout.readline().startswith("train run 1  ")
    (tmp_path / "go").touch()
    showing(screen, "train run 1  succeeded.*ENDED")
    rest = piped.stdout.read()
    assert "\x1b" not in rest and "succeeded" in rest and piped.wait() == 0


def test_logs_are_the_bytes_written_and_can_be_searched_afterwards(cli):
    script = """
        import os, sys
        attempt, rank = os.environ["GPULAUNCH_ATTEMPT"], os.environ["RANK"]
        sys.stdout.buffer.write(b"\\xff\\x1b[31m\\r\\n")
        print("".join(f"try {attempt} rank {rank} line {n}\\n" for n in range(9000)), end="open")
        sys.exit(attempt == "0")
    """
    write("train.py", script)
    run = cli.json(*RUN, "--machines", 2, "--max-restarts", 1, "--", "train.py")
    stored = Path(run["output"], "logs/attempt-1/machine-1-rank-1.log").read_bytes()
    assert run["released"] and stored.startswith(b"\xff\x1b[31m\r\ntry 1 rank 1 line 0\n")

    def logs(*options):
        return cli("logs", "train", *options).stdout.splitlines()

    assert logs("--rank", 1, "--attempt", 1, "--tail", 2) == [
        "[m1 r1] try 1 rank 1 line 8999",
        "[m1 r1] open",
    ]
    assert logs("--machine", 0, "--grep", "1 rank . line 7$") == ["[m0 r0] try 1 rank 0 line 7"]
    assert logs("--rank", 0, "--grep", "line 1.$", "--tail", 1, "-f") == [
        "[m0 r0] try 1 rank 0 line 19"
    ]
    assert logs("--tail", 5000) == logs()[-5000:]
    assert logs("--tail", 0) == []
    assert "not a regular expression" in cli("logs", "train", "--grep", "(", status=2).stderr
    why = cli.json("why", "train")
    assert (why["kind"], [cause["attempt"] for cause in why["earlier"]]) == ("none", [0])
    assert cli.json("why", "train", "--attempt", 0)["kind"] == "exit"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(Path(path).read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_a_faulty_gpu_gets_its_machine_replaced_and_a_faulty_script_does_not(cli):
    script = """
        import os, time
        for step in range(5):
            print(f"step {step} loss={1 / (step + 1):.3f} val_acc: {step * 10}")
        if os.environ["RANK"] == "1":
            time.sleep(1)
            if os.environ["GPULAUNCH_ATTEMPT"] == "0":
                raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
            raise ValueError("<script>alert(1)</script>")
    """
    write("train.py", script)
    done = cli(*RUN, "--json", "--machines", 2, "--", "train.py", "<img src=x>", status=1)
    assert "Machine 1 is being replaced." in done.stderr
    first, second = (s["machines"] for s in latest_run("train").timeline if "attempt" in s)
    assert first[0] == second[0] and first[1] != second[1]

    page = Page(Path(json.loads(done.stdout)["output"], "report.html"))
    for words in ("ValueError: <script>alert(1)</script>", "<img src=x>", "has a faulty GPU"):
        assert words in page.text
    for words in ("machine 1, new", "Receipt", "loss 0.2", "val_acc 40"):
        assert words in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link"}
    assert [len(a["points"].split()) for tag, a in page.tags if tag == "polyline"] == [5, 5]


def test_curves_come_from_tensorboard_and_leave_out_lost_work(cli):
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    output = Path(cli.json(*RUN, "--", "true")["output"], "outputs")
    output.mkdir(exist_ok=True)
    for name, steps, value in (("1", (0, 100, 200, 300), 2.0), ("2", (200, 300), 0.5)):
        with (output / f"events.out.tfevents.{name}").open("wb") as file:
            for step in steps:
                event = Event(step=step, wall_time=1.0)
                for tag in ("losses/xent", "losses/test_1", "times/step"):
                    event.summary.value.add(tag=tag, simple_value=value)
                RecordWriter(file).write(event.SerializeToString())
            file.write(b"torn")
    points = [(0, 2.0), (100, 2.0), (200, 0.5), (300, 0.5)]
    assert [(chart.title, chart.curves) for chart in curves.charts(latest_run("true"))] == [
        ("Loss", {"losses/xent": points}),
        ("Accuracy", {"losses/test_1": points}),
    ]


def test_why_covers_runs_that_no_rank_ended(cli):
    cli(*RUN, "--name", "a", "--setup", "exit 4", "--", "true", status=1)
    why = cli.json("why", "a")
    assert (why["kind"], why["machine"], why["rank"]) == ("setup", 0, None)
    cli(*RUN, "--name", "b", "--detach", "--", "sleep", 600)
    cli("cancel", "b")
    assert cli.json("why", "b")["kind"] == "cancelled"
    cli("why", "c", status=2)
