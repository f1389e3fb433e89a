"""Which files are synced."""

import os
from pathlib import Path

import pytest

from gpulaunch import UsageError
from gpulaunch.remote.selection import select
from support import write

pytestmark = pytest.mark.usefixtures("project")


def names(folder="."):
    found = [entry.path for entry in select(Path(folder), 10**9).entries]
    return [name for name in found if not name.endswith(("ignore", ".gitmodules"))]


@pytest.mark.parametrize("is_repository", [True, False])
def test_ignore_files_apply_as_in_git_with_or_without_it(git, is_repository):
    if is_repository:
        git("init")
    write(".gitignore", "*.json\n!config.json\n/build/\nlogs\n!logs/keep\n")
    write("folder/.gitignore", "hello.txt\n!own.json\n")
    write(".gpulaunchignore", "notes/\r\n*.bin\r\n")
    sent = ["config.json", "folder/build/x", "folder/own.json", "hello.txt", "it's #1"]
    kept = ["a.json", "build/x", "logs/keep", "folder/hello.txt", "notes/a", "folder/w.bin"]
    for name in [*sent, *kept, "__pycache__/x.pyc", "env/pyvenv.cfg", "env/bin/python"]:
        write(name)
    assert names() == sent


def test_git_has_the_last_word(git, tmp_path):
    library = write(tmp_path / "library/code.py").parent
    for folder in (library, "."):
        git("init", cwd=folder)
    git("add", ".", cwd=library)
    git("commit", "-m", "first", cwd=library)
    git("submodule", "add", library, "vendor")
    write(".gitignore", "*.json\nscratch/")
    write(".git/info/exclude", "private")
    for name in ("forced.json", "deleted", "private", "vendor/untracked.py", "scratch/try.py"):
        write(name)
    git("add", "--force", "forced.json", "deleted")
    os.remove("deleted")
    assert names() == ["forced.json", "vendor/code.py", "vendor/untracked.py"]
    assert names("scratch") == ["try.py"]


def test_thirty_thousand_ignored_files_do_not_matter(git):
    git("init")
    write(".gitignore", "*.tmp")
    for number in range(30_000):
        Path(f"{number:0100}.tmp").touch()
    write("train.py")
    assert names() == ["train.py"]


def test_a_forgotten_data_folder_is_named():
    write("train.py", "x")
    for name in ("data/a", "data/b"):
        os.truncate(write(name), 20 * 10**9)
    with pytest.raises(UsageError, match=r"40 GB to sync.*\n.*\n +40 GB  data/\n +1 B  train.py"):
        names()


def test_outside_links_and_windows_scripts_get_a_warning():
    Path("inside").symlink_to("run.sh")
    Path("outside").symlink_to("../data")
    Path("run.sh").write_bytes(b"echo\r\n")
    Path("table.csv").write_bytes(b"a,b\r\n")
    os.mkfifo("pipe")
    selection = select(Path(), 10**9)
    assert [warning.split()[0] for warning in selection.warnings] == ["outside", "run.sh"]
    assert names() == ["inside", "outside", "run.sh", "table.csv"]
