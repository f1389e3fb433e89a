"""The contract of a task's file methods."""

import os
import shlex
from pathlib import Path

import pytest

import gpulaunch
from support import tree, write


def listing(task):
    found = task.run("(cd; find . ! -type d)")
    return sorted(line[2:] for line in found.splitlines() if not line.startswith("./."))


def test_paths_start_at_home_wherever_the_shell_stands(task):
    task.run("cd /")
    task.write("note", "é\r\nno end")
    assert task.read("~/note") == task.read(f"{task.homedir}/note") == "é\r\nno end"
    assert task.exists("note") and task.exists("~") and not task.exists("other")
    assert task.isdir("~") and not task.isdir("note") and not task.isdir("other")


def test_missing_files_raise_os_errors_that_name_machine_and_path(task):
    for action in (task.read, task.download, lambda path: task.write(f"{path}/x", "")):
        with pytest.raises(FileNotFoundError, match=r"machine 0 of test.*absent"):
            action("absent")
    with pytest.raises(gpulaunch.UsageError, match="absent"):
        task.upload("absent")
    assert not os.listdir()


def test_write_keeps_a_files_mode_and_follows_a_link(task):
    task.run("echo old >real; chmod 750 real; ln -s real link")
    task.write("link", "")
    assert task.run("cat real; ls -l real | cut -c-10; readlink link") == "-rwxr-x---\nreal\n"


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        ("a/b.py", "", ["b.py"]),
        ("a/b.py", "there", ["there/b.py"]),
        ("a/b.py", "~/x y", ["x y"]),
        ("a/b.py", "new/deep/", ["new/deep/b.py"]),
        ("a/d", "", ["d/e/it's #1"]),
        ("a/d/", "", ["d/e/it's #1"]),
        ("a/d", "there", ["there/e/it's #1"]),
        ("a/*.py", "", ["b.py", "c.py"]),
        ("a/*.py", "there", ["there/b.py", "there/c.py"]),
        ("a/*.none", "", []),
    ],
)
def test_where_an_upload_lands(task, source, target, expected):
    for name in ("a/b.py", "a/c.py", "a/d/e/it's #1"):
        write(name, name)
    task.run("mkdir there")
    task.upload(source, target)
    task.upload(source, target)
    assert listing(task) == expected


def test_upload_follows_links_keeps_modes_and_can_leave_a_file_alone(task):
    write("real/tool", "#!/bin/sh\necho ran\n", 0o755)
    Path("d").mkdir()
    Path("d/linked").symlink_to("../real")
    task.upload("d")
    assert task.run("test ! -L d/linked && d/linked/tool") == "ran\n"
    task.upload(write("other", "new"), "d/linked/tool", dont_overwrite=True)
    assert task.run("d/linked/tool") == "ran\n"


def test_a_loop_of_links_is_an_error(task):
    Path("d").mkdir()
    Path("d/self").symlink_to(".")
    with pytest.raises(OSError, match="leads back"):
        task.upload("d")


@pytest.mark.parametrize(
    ("source", "target", "expected"),
    [
        (".", "", "d/f"),
        ("d/", "", "f"),
        ("d", "", "d/f"),
        ("d/", "x", "x/f"),
        ("d", "x", "x/d/f"),
        ("d/f", "", "f"),
    ],
)
def test_rsync_has_the_trailing_slash_rule(task, source, target, expected):
    write("d/f")
    task.rsync(source, target)
    assert listing(task) == [expected]


def test_rsync_leaves_out_caches_and_keys_and_deletes_nothing(task):
    for name in (".ssh/id", "a/__pycache__/x", "wandb/run-1/x", "wandb/settings", ".git/HEAD"):
        write(f"d/{name}")
    Path("d/link").symlink_to("wandb")
    task.rsync("d/", "x", exclude_git=True)
    assert task.run("cd x; find . ! -type d | sort; readlink link") == (
        "./link\n./wandb/settings\nwandb\n"
    )
    os.remove("d/wandb/settings")
    task.rsync("d/", "x")
    assert task.exists("x/wandb/settings") and task.exists("x/.git/HEAD")


def test_large_and_oddly_named_files_go_there_and_back(task):
    data = os.urandom(20 << 20)
    names = ["abc de/a.txt", "new\nline", "-rf", "$(touch x)", "empty"]
    for name in names:
        write(f"d/{name}", "" if name == "empty" else "text")
    Path("d/large").write_bytes(data)
    task.upload("d")
    assert task.download("d", "back") == Path("back")
    assert tree("back") == tree("d")
    assert task.download("d/large").read_bytes() == data
    assert task.download("d/empty", "back/abc de") == Path("back/abc de/empty")


@pytest.mark.default_cloud("aws")
def test_sync_mirrors_the_folder_and_moves_the_shell_into_it(task):
    for name in ("train.py", "gone/old.py", "edited.py", "becomes_folder"):
        write(name, name)
    write("tool.sh", "#!/bin/sh\necho ran\n", 0o755)
    Path("link").symlink_to("train.py")
    task.sync()
    assert task.run("./tool.sh; readlink link; echo tampered >edited.py; touch result") == (
        "ran\ntrain.py\n"
    )
    unchanged = task.run("ls -i train.py")
    for name in ("gone/old.py", "becomes_folder"):
        os.remove(name)
    write("becomes_folder/new.py")
    task.sync()
    assert task.run("ls") == "becomes_folder\nedited.py\nlink\nresult\ntool.sh\ntrain.py\n"
    assert task.read(f"{task.workdir}/edited.py") == "edited.py"
    assert task.run("ls -i train.py") == unchanged


@pytest.mark.parametrize("spelling", ["dir", "dir/", "../my project/dir", "link"])
def test_sync_has_one_layout(task, spelling):
    write("dir/a.txt")
    Path("link").symlink_to("dir")
    task.sync(spelling)
    assert task.run("pwd; find . -type f") == f"{task.workdir}\n./a.txt\n"


def test_sync_warns_of_outside_links_and_windows_scripts_and_alters_neither(task, caplog):
    Path("run.sh").write_bytes(b"echo\r\n")
    Path("data").symlink_to("../elsewhere")
    task.sync()
    assert "data is a link to ../elsewhere" in caplog.text
    assert "run.sh has Windows line ends" in caplog.text
    assert task.run("cat run.sh; readlink data") == "echo\r\n../elsewhere\n"


def test_file_methods_do_not_wait_for_a_busy_shell(task):
    task.run(
        f"until [ -e {shlex.quote(task.workdir)}/go ]; do sleep .02; done; touch seen",
        non_blocking=True,
    )
    assert not task.wait_for_file("seen", max_wait_sec=0.05)
    write("go")
    task.sync()
    assert task.wait_for_file("seen", max_wait_sec=60)


def test_sync_never_writes_or_deletes_through_a_link_made_on_the_machine(job):
    write("data/README", "the project's" * 50_000)
    write("data/gone")
    job.sync()
    first = job.tasks[0]
    first.run("mv data ~/theirs; echo theirs >~/theirs/README; ln -s ~/theirs data")
    os.remove("data/gone")
    write("data/README", "edited" * 100_000)
    write("new", "file")
    job.sync()
    assert first.run("cat new ~/theirs/README; ls ~/theirs") == "filetheirs\nREADME\ngone\n"
    assert job.tasks[1].run("ls data; head -c 6 data/README") == "README\nedited"
