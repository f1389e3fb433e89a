"""Past a limit there is a clear refusal. Most are lowered here, so that they are cheap to reach."""

import io
import os
import re
import struct
import subprocess
import sys
import tarfile
import zlib
from pathlib import Path

import pytest

import gpulaunch
from gpulaunch import MachineError, UsageError, lines
from gpulaunch.agent.files import filesystem
from gpulaunch.agent.storage import archives
from gpulaunch.common import file_tree, wire
from gpulaunch.common.errors import OperationError
from gpulaunch.remote import selection, stream
from gpulaunch.remote.stream import ProcessStream, WatchedStream
from gpulaunch.spec import settings
from gpulaunch.supervisor.results import collect
from support import write


def test_the_manual_states_these_limits(home):
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    stated = re.findall(r"\| ([0-9,]+) \|", page.partition("## Files and output")[2])
    assert [int(figure.replace(",", "")) for figure in stated] == [
        *(
            settings.sync_limit(),
            selection.MOST_FILES,
            selection.MOST_LEVELS,
            file_tree.MOST_ENTRIES,
        ),
        *(wire.MOST_BYTES, lines.MOST_KEPT, lines.LONGEST_LINE, stream._MOST_CHATTER),
        *(archives._LONGEST_HEADER, collect._MOST_LISTED),
    ]


@pytest.mark.parametrize("is_repository", [True, False])
def test_too_many_files_to_sync_are_named_by_folder(git, monkeypatch, is_repository):
    if is_repository:
        git("init")
    monkeypatch.setattr(selection, "MOST_FILES", 20)
    for number in range(20):
        write(f"pictures/{number}")
    assert len(selection.select(Path(), 10**9).entries) == 20
    write("train.py")
    with pytest.raises(UsageError, match=r"the limit of 20\n.*\n +20  pictures/\n +1  train.py"):
        selection.select(Path(), 10**9)


@pytest.mark.parametrize("is_repository", [True, False])
def test_folders_that_are_too_deep_are_refused_unless_left_out(git, is_repository):
    if is_repository:
        git("init")
    write("fine/" * selection.MOST_LEVELS + "x")
    write("d/" * 400 + "x")
    with pytest.raises(UsageError, match="/d has folders over 100 levels"):
        selection.select(Path(), 10**9)
    write(".gpulaunchignore", "d/")
    assert len(selection.select(Path(), 10**9).entries) == 2


def test_links_that_multiply_a_folder_end_at_the_limit(project, monkeypatch):
    monkeypatch.setattr(file_tree, "MOST_ENTRIES", 100)
    for level in range(30):
        write(f"{level}/file")
        for name in "ab":
            Path(f"{level}/{name}").symlink_to(f"../{level + 1}")
    with pytest.raises(OSError, match="Over 100 files and folders"):
        filesystem.scan(None, "0", follow=True)


def test_a_task_refuses_to_read_too_much_and_keeps_the_end_of_endless_output(project, monkeypatch):
    task = gpulaunch.make_task("job")
    task.run("touch large")
    os.truncate(f"{task.homedir}/large", 5 << 30)
    with pytest.raises(OSError, match=r"Over 1 GiB.*download.* on machine 0 of job.*large"):
        task.read("large")
    monkeypatch.setattr(lines, "MOST_KEPT", 7)
    kept = "[gpulaunch: the first 3,388,888 bytes of this output were not kept]\n500000\n"
    assert task.run("seq 500000") == task.output == kept


def test_a_frame_is_bounded_however_it_is_packed(monkeypatch):
    monkeypatch.setattr(wire, "MOST_BYTES", 1000)
    packed = zlib.compress(bytes(100_000))
    for sizes in [(2, len(packed), False, True), (2, 2**32 - 1, False, False)]:
        with pytest.raises(OSError, match="limit for one request"):
            wire.receive(io.BytesIO(struct.pack("!II??", *sizes) + b"{}" + packed))
    for action in (lambda: wire.frame({}, bytes(1001)), lambda: filesystem.read(None, "/dev/zero")):
        with pytest.raises(OSError, match="limit for one request"):
            action()


@pytest.mark.parametrize("argv", [["yes", "chatter " * 20], ["cat", "/dev/zero"]])
def test_a_login_that_prints_without_end_is_given_up(argv):
    line = WatchedStream(ProcessStream(argv, lambda *_: MachineError("it ended")), "h1", 60)
    with pytest.raises(MachineError, match="h1 printed over 4 MiB"):
        line.start("pass")


def test_an_archives_header_is_not_read_whatever_its_size(tmp_path):
    with tarfile.open(tmp_path / "a.tgz", "w:gz", format=tarfile.GNU_FORMAT) as archive:
        for name in ("first", "n" * (2 << 20)):
            archive.addfile(tarfile.TarInfo(name))
    with pytest.raises(OperationError, match="header is over 1 MiB"):
        archives.unpack(str(tmp_path / "a.tgz"), str(tmp_path / "to"), "it")


def test_many_machines_fit_under_a_low_limit_on_open_files():
    program = """if 1:
        import resource, socket, types
        from gpulaunch.parallel import on_all
        limit = resource.RLIMIT_NOFILE
        resource.setrlimit(limit, (256, resource.getrlimit(limit)[1]))
        on_all([types.SimpleNamespace(index=n) for n in range(200)], lambda _: socket.socketpair())
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_record_lists_a_bounded_number_of_files_that_were_left(cli):
    script = "for n in $(seq 1005); do echo >$n; done"
    run = cli.json("run", "--launcher", "none", "--collect-limit", "2B", "--", "sh", "-c", script)
    assert len(run["left_behind"]) == 1001
    assert run["left_behind"][-1].endswith("/workdir (3 more files, 3 B)")
