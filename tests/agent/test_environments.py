"""Conda and virtual environments, with real conda and micromamba and a channel of our own."""

import hashlib
import http.server
import io
import json
import shutil
import tarfile
import threading
from functools import partial
from pathlib import Path

import pytest

import gpulaunch
from support import require, tool, write
from testbed.bed import LAPTOP

NONE = ("run", "--name", "job", "--launcher", "none", "--keep")


def archive(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:bz2" if path.suffix == ".bz2" else "w") as tar:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(data), 0o755
            tar.addfile(member, io.BytesIO(data))


@pytest.fixture
def site(bed, tmp_path):
    """A web server on the laptop, with a conda channel that has `greet` 1 and 2."""
    root, packages = tmp_path / "site", {}
    for version in "12":
        name = f"greet-{version}-0.tar.bz2"
        index = {"name": "greet", "version": version, "build": "0", "build_number": 0}
        index |= {"depends": [], "noarch": "generic", "subdir": "noarch"}
        files = {
            "bin/greet": f'#!/bin/sh\necho "greet {version} $HOOKED"\n'.encode(),
            "etc/conda/activate.d/greet.sh": b"export HOOKED=hooked\n",
        }
        info = {"info/index.json": json.dumps(index), "info/files": "\n".join(files)}
        archive(root / "noarch" / name, files | {k: v.encode() for k, v in info.items()})
        data = (root / "noarch" / name).read_bytes()
        packages[name] = index | {"size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    write(root / "noarch/repodata.json", json.dumps({"packages": packages}))
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=root)
    with http.server.ThreadingHTTPServer((LAPTOP, 8000), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        yield root
        server.shutdown()


URL = f"http://{LAPTOP}:8000"


def environment_file(version):
    return write("env/environment.yml", f"channels: [{URL}]\ndependencies: [greet={version}]")


def micromamba():
    require(shutil.which("micromamba"), "needs micromamba")
    return Path(shutil.which("micromamba"))


def install(host, manager):
    """Put a manager where people have it, and on no PATH. Returns its path on the host."""
    host.write(".condarc", "solver: classic\nnotify_outdated_conda: false\nchannels: []\n")
    if manager == "conda":
        (host.home / "miniforge3").symlink_to(tool("conda"))
        return "~/miniforge3/bin/conda"
    shutil.copy(micromamba(), host.write(".local/bin/micromamba", ""))
    return "~/.local/bin/micromamba"


@pytest.mark.parametrize("manager", ["conda", "micromamba"])
@pytest.mark.sample("conda")
def test_a_named_environment_is_found_wherever_its_manager_is(bed, site, cli, manager):
    [host] = bed.boot(1)
    program = install(host, manager)
    task = gpulaunch.make_task("job", hosts=bed.hosts_file())
    task.run(f"{program} create -qy -n train --override-channels -c {URL} greet=1")
    assert "[m0 r0] greet 1 hooked\n" in cli(*NONE, "--conda-env", "train", "--", "greet").stdout
    assert cli("exec", "job", "--", "greet").stdout == "greet 1 hooked\n"
    missing = cli(*NONE, "--conda-env", "trian", "--", "greet", status=1).stderr
    assert "no conda environment called trian" in missing and "train" in missing

    task.run("conda activate train")
    assert task.run("greet") == "greet 1 hooked\n"
    assert ".bashrc" not in host.files()


def test_conda_is_activated_where_only_an_interactive_bashrc_knows_of_it(bed):
    [host] = bed.boot(1)
    hook = f"source {tool('conda')}/etc/profile.d/conda.sh"
    text = f"case $- in *i*) ;; *) return;; esac\n{hook}\n"
    bashrc = host.write(".bashrc", text)
    host.write(".conda/envs/x/conda-meta/history", "")
    task = gpulaunch.make_task("job", hosts=bed.hosts_file())
    task.run("conda activate x")
    assert task.run("printenv CONDA_PREFIX") == "/home/ubuntu/.conda/envs/x\n"
    assert bashrc.read_text() == text


@pytest.mark.parametrize("manager", [pytest.param("conda", marks=pytest.mark.full), "micromamba"])
@pytest.mark.full
def test_an_environment_file_is_made_skipped_and_updated(bed, site, cli, manager):
    install(*bed.boot(1), manager)

    def run(version):
        options = ("--hosts", bed.hosts_file(), "--conda-env", environment_file(version))
        done = cli(*NONE, *options, "--setup", "greet >>setups", "--", "cat", "setups")
        return done.stdout.count("] greet"), f"greet {version} hooked" in done.stdout, done.stderr

    assert run(1)[:2] == (1, True)
    again = run(1)
    assert again[:2] == (1, True) and "Skipping the environment" in again[2]
    assert run(2)[:2] == (2, True)


@pytest.mark.full
def test_micromamba_is_installed_on_a_machine_without_conda(bed, site, cli, home):
    [host] = bed.boot(1)
    archive(site / "linux-64.tar", {"bin/micromamba": micromamba().read_bytes()})
    shutil.copy(site / "linux-64.tar", site / "linux-aarch64.tar")
    options = ("--hosts", bed.hosts_file(), "--conda-env", environment_file(2), "--", "greet")
    for source, complaint in [
        (f"{URL}/absent", "Set micromamba_source"),
        (f"{URL}/noarch/repodata.json", "is not micromamba"),
        (f"{URL}/{{platform}}.tar#sha256=00", "its SHA-256 is"),
    ]:
        write(home / "config.yaml", f"micromamba_source: {source}")
        assert complaint in cli(*NONE, *options, status=1).stderr
    write(home / "config.yaml", f"micromamba_source: {URL}/{{platform}}.tar")
    assert "greet 2 hooked" in cli(*NONE, *options).stdout
    cli("down", "job")
    assert not [name for name in host.files() if "mamba" in name or "conda" in name]


@pytest.mark.full
def test_a_virtual_environment_is_made_and_a_later_run_can_do_without(cli):
    show = ("--", "python", "-c", "import sys; print(sys.prefix)")
    assert "/workdir/my env\n" in cli(*NONE, "--venv", "my env", *show).stdout
    assert not Path("gpulaunch-runs/job/1/outputs").exists()
    assert "my env" not in cli(*NONE, *show).stdout


def test_set_up_runs_again_when_a_file_that_it_names_changes(cli):
    def count():
        done = cli(*NONE, "--setup", "sh tools/setup.sh", "--", "cat", "runs")
        return done.stdout.count("] ran")

    write("tools/setup.sh", "test -f requirements.txt; echo ran >>runs")
    Path("requirements.txt").write_text("-r base.txt", "utf-16")  # As PowerShell saves it.
    write("base.txt", "numpy")
    assert count() == 1
    write("train.py", "not an input")
    assert count() == 1
    write("base.txt", "scipy")
    assert count() == 2
