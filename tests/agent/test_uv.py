"""`uv run` as the command, with the real uv, on hosts that have none."""

import hashlib
import http.server
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import threading
import zipfile
from functools import partial
from pathlib import Path

import pytest

from support import write
from testbed.bed import LAPTOP

UV = Path(sys.executable).with_name("uv")
URL = f"http://{LAPTOP}:8000"
GREET = "import os, greet; print('greet', greet.VERSION, 'of', os.environ['WORLD_SIZE'])"


def wheel(name, number, files):
    path, info = Path(f"wheels/{name}-{number}-py3-none-any.whl"), f"{name}-{number}.dist-info"
    path.parent.mkdir(exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {number}"
        )
        archive.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any"
        )
        archive.writestr(f"{info}/RECORD", "")
        for file, text in files.items():
            archive.writestr(file, text)


def lock(*dependencies):
    project = f"""
        [project]
        name = "demo"
        version = "1"
        requires-python = ">=3.8"
        dependencies = {list(dependencies)}
        [tool.uv]
        no-index = true
        find-links = ["wheels"]
        python-downloads = "never"
    """
    write("pyproject.toml", project)
    subprocess.run([UV, "lock", "--offline", "--no-cache", "-q", "-p", sys.executable], check=True)


@pytest.fixture
def site(bed, home, tmp_path):
    """A web server with a release of uv, where `uv_source` leads. The project has two wheels."""
    for number in (1, 2):
        wheel("greet", number, {"greet.py": f"VERSION = {number}"})
    root = tmp_path / "site"
    root.mkdir()
    with tarfile.open(root / "uv.tar.gz", "w") as tar:  # Not compressed, to save seconds.
        tar.add(UV.resolve(), "uv-linux/uv")
    digest = hashlib.sha256((root / "uv.tar.gz").read_bytes()).hexdigest()
    write(root / "uv.tar.gz.sha256", f"{digest}  uv.tar.gz\n")
    write(home / "config.yaml", f"uv_source: {URL}/uv.tar.gz")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer((LAPTOP, 8000), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield root
        server.shutdown()


@pytest.fixture
def run(bed, cli, site):
    def start(*arguments, **options):
        done = cli(
            "run", "--name", "job", "--hosts", bed.hosts_file(), "--keep", *arguments, **options
        )
        return done.stdout + done.stderr

    return start


def test_a_project_runs_as_locked_and_is_set_up_only_when_that_changes(bed, cli, run):
    bed.boot(2)
    write("t.py", GREET)
    lock("greet==1")
    lock("greet")  # The lock file stays at 1, though there is a 2.
    first = run("--", "uv", "run", "t.py")
    assert first.count("] greet 1 of 2") == 2 and "Installing it from" in first
    assert not [path for path in Path("gpulaunch-runs").rglob("*") if path.name == ".venv"]
    assert "Skipping uv's set-up" in run("--", "uv", "run", "t.py")
    assert (
        "VERSION 1"
        in cli(
            "exec", "job", "--", "python -c 'import greet as g; print(\"VERSION\", g.VERSION)'"
        ).stdout
    )
    lock("greet==2")
    changed = run("--", "uv", "run", "t.py")
    assert changed.count("] greet 2 of 2") == 2 and "Installing it from" not in changed


def test_a_download_that_fails_its_checksum_or_has_none_is_not_installed(bed, run, site):
    (host,) = bed.boot(1)
    write("t.py", GREET)
    write(site / "uv.tar.gz.sha256", "0" * 64)
    assert f"not {'0' * 64}" in run("--", "uv", "run", "t.py", status=1)
    (site / "uv.tar.gz.sha256").unlink()
    assert "cannot download its checksum" in run("--", "uv", "run", "t.py", status=1)
    assert not [path for path in host.files() if str(path).endswith("/uv/uv")]


@pytest.mark.full
def test_a_launcher_behind_uv_run_is_the_projects_own(bed, run):
    bed.boot(2)
    # This "torch" only puts the tests' own packages within reach.
    wheel("torch", 1, {"tests.pth": sysconfig.get_path("purelib")})
    lock("greet==1")
    write("t.py", f"import torch; torch.distributed.init_process_group('gloo')\n{GREET}")
    command = ("--", "uv", "run", "--locked", "torchrun", "--nproc_per_node", 2, "t.py")
    assert "uv add torch" in run(*command, status=2)
    lock("greet==1", "torch")
    assert run(*command).count("] greet 1 of 4") == 4


@pytest.mark.full
def test_extra_packages_inline_metadata_and_a_deleted_environment(bed, cli, run):
    bed.boot(1)
    lock("greet==1")
    write("t.py", GREET)
    plain = ("--launcher", "none", "--", "uv", "run")
    assert "] greet 1" in run("--setup", "uv --version", *plain, "-m", "t")
    cli("exec", "job", "--", "rm -r \"$(python -c 'import sys; print(sys.prefix)' | grep .venv$)\"")
    assert "Starting uv's set-up" in run(*plain, "-m", "t")
    assert "] greet 2" in run(*plain, "--with", "greet==2", "t.py")
    write("own.py", f'# /// script\n# dependencies = ["greet==2"]\n# ///\n{GREET}')
    assert "] greet 2" in run(*plain, "--no-index", "-f", "wheels", "own.py")
    assert (
        "No module named 'greet'"
        in cli("run", "--name", "job", "--launcher", "none", "--", "t.py", status=1).stderr
    )


@pytest.mark.full
def test_a_machines_own_uv_is_used(bed, run, site):
    (host,) = bed.boot(1)
    shutil.copy(UV, host.write(".cargo/bin/uv", ""))
    (host.home / ".cargo/bin/uv").chmod(0o755)
    (site / "uv.tar.gz").unlink()
    lock("greet==1")
    write("t.py", GREET)
    assert "] greet 1" in run("--", "uv", "run", "t.py")
