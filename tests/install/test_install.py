"""The package as users install it, away from the checkout."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path

import pytest

from speedups import add_quick_torch_import
from support import Cli, tool, write

ROOT = Path(__file__).parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]


def copy_checkout(copy):
    for name in ("launcher", "training", "schedules", "docs", "examples"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, copy)


def build_wheel(copy):
    subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", copy.parent, copy], check=True)
    return next(copy.parent.glob("gpulaunch-*.whl"))


def install(package, venv, python=sys.executable):
    """Put the package in a new environment, and return its command."""
    subprocess.run([python, "-m", "venv", "--without-pip", venv], check=True)
    # The SDKs have thousands of modules, and compiling them is most of an installation's time.
    words = ["--python", venv / "bin/python", "install", "--no-compile", package]
    subprocess.run([*PIP, *words], check=True)
    return Cli([venv / "bin/gpulaunch"])


def test_the_source_archive_has_the_licence_and_the_manual(tmp_path):
    copy_checkout(tmp_path)
    build = "from setuptools.build_meta import build_sdist; build_sdist('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    with tarfile.open(next(tmp_path.glob("dist/*.tar.gz"))) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"LICENSE", "docs/reference.md", "examples/job.yaml", "schedules/sample.yaml"} <= names


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
@pytest.mark.long
def test_an_installed_copy_runs_the_main_job(project, git, tmp_path, source):
    copy, venv = tmp_path / "copy", tmp_path / "venv"
    copy_checkout(copy)
    if source == "git":
        for step in (["init"], ["add", "."], ["commit", "-m", "all"]):
            git(*step, cwd=copy)
        package = f"git+{copy.as_uri()}"
    else:
        package = build_wheel(copy)
    cli = install(package, venv)
    shutil.rmtree(copy)
    about = next(venv.glob("lib/python*/site-packages/gpulaunch-*.dist-info"))
    assert "License-Expression: MIT" in (about / "METADATA").read_text()
    assert "The gpulaunch authors" in (about / "licenses/LICENSE").read_text()

    assert '"max_cost"' in cli("schema").stdout
    refusal = cli("imagenet", "--machines", 2, status=2).stderr
    assert f"{venv}/bin/python -m pip install torch" in refusal
    assert not list(project.iterdir())

    # Gives it this environment's torch. A folder added so does not bring the editable install.
    packages = next(venv.glob("lib/python*/site-packages"))
    (packages / "torch.pth").write_text(sysconfig.get_path("purelib"))
    add_quick_torch_import(packages)
    assert cli.json("imagenet", "--machines", 2, "--epochs", 4)["result"]["top1"] > 80


@pytest.fixture(params=["3.12", "3.14"])
def later_cli(request, tmp_path):
    """The wheel's command under a later Python. It comes before a cloud, which cuts pip off."""
    version = request.param
    python = tool(f"python{version.replace('.', '')}") / f"bin/python{version}"
    copy_checkout(tmp_path / "copy")
    return install(build_wheel(tmp_path / "copy"), tmp_path / "venv", python)


@pytest.mark.full
@pytest.mark.long
def test_a_later_python_launches_on_each_cloud(later_cli, aws, aliyun, monkeypatch):
    # By name, since for an address no host name is ever sent.
    monkeypatch.setenv("GPULAUNCH_ALIYUN_ENDPOINT", f"localhost:{aliyun.tls.port}")
    write("hello.sh", "echo hello from the machine\n")
    for cloud in (aws, aliyun):
        where = ("--cloud", cloud.name, "--instance-type", cloud.small, "--name", cloud.name)
        done = later_cli("run", *where, "--yes", "--launcher", "none", "--", "sh", "hello.sh")
        assert "hello from the machine" in done.stdout
        assert not re.search(r"\w+Warning", done.stderr)
        cloud.settle()
        assert len(cloud.instances) == 1 and not cloud.living()
    assert set(aliyun.tls.names) == {"localhost"}
