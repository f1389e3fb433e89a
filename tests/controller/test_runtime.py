"""The launcher on a controller: whatever Python that has, and with no package index."""

import importlib.metadata
import shutil
import sys
import sysconfig
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path

import pytest
from controller.away import hand_over

import gpulaunch
from gpulaunch.errors import GpulaunchError
from gpulaunch.runs import planning
from gpulaunch.runs.controller import packages
from supervisor.drill import Drill
from support import tool

pytestmark = pytest.mark.full


def install_on(host):
    """Give a host a virtual environment with a copy of this gpulaunch, and put it on PATH."""
    environment = host.home / "tools"
    site = environment / f"lib/python3.{sys.version_info.minor}/site-packages"
    for name, source in {
        "gpulaunch": Path(gpulaunch.__file__).parent,
        "gpulaunch_training": planning.training_package(),
    }.items():
        shutil.copytree(source, site / name, ignore=shutil.ignore_patterns("__pycache__"))
    (site / "others.pth").write_text(sysconfig.get_path("purelib"))
    host.write("tools/pyvenv.cfg", f"home = {sys.base_prefix}/bin\n")
    host.write("tools/bin/gpulaunch", "#!/home/ubuntu/tools/bin/python\n", 0o755)
    (environment / "bin/python").symlink_to(Path(sys.executable).resolve())
    host.write(".bashrc", "PATH=$PATH:~/tools/bin\n")
    return site


@pytest.mark.parametrize("is_same", [True, False], ids=["same", "edited"])
def test_an_installed_gpulaunch_is_used_only_if_it_is_the_same(bed, cli, is_same):
    worker, boss = bed.boot(2)
    site = install_on(boss)
    if not is_same:
        with (site / "gpulaunch/timeouts.py").open("a") as file:
            file.write("# An edit.\n")
    drill = Drill(cli)
    away = hand_over(drill, [worker], boss)
    assert (away.root / "library").exists() != is_same
    assert ("nothing is installed" in away.said) == is_same
    drill.finish()


def test_a_host_with_only_an_old_python_gets_the_clients(bed, cli):
    old = tool("python38").resolve()
    [worker] = bed.boot(1)
    [boss] = bed.boot(1, hide=[str(Path("/usr/bin/python3").resolve())])
    shutil.copytree(old, boss.home / "miniconda", symlinks=True)
    drill = Drill(cli)
    away = hand_over(drill, [worker], boss)
    assert "/interpreter/bin/python3" in (away.root / "python").read_text()
    drill.finish()


def test_compiled_packages_for_another_computer_come_from_the_clients_index(
    home, tmp_path, monkeypatch
):
    target = replace(packages.Python.own(), version="3.12.3", machine="riscv64", glibc="2.39")
    index = tmp_path / "index"
    index.mkdir()
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(index))
    with pytest.raises(GpulaunchError, match="No matching distribution"):
        packages.dependencies(["hosts"], target, copy_compiled=False)

    for found in importlib.metadata.distributions():
        if "-none-any" not in (found.read_text("WHEEL") or "-none-any"):
            name = f"{found.name.replace('-', '_')}-{found.version}"
            tag = "cp312-cp312-manylinux_2_28_riscv64"
            with zipfile.ZipFile(index / f"{name}-{tag}.whl", "w") as wheel:
                wheel.writestr(f"{found.name.lower()}.riscv", "")
                about = f"Metadata-Version: 2.1\nName: {found.name}\nVersion: {found.version}\n"
                wheel.writestr(f"{name}.dist-info/METADATA", about)
                wheel.writestr(f"{name}.dist-info/WHEEL", f"Wheel-Version: 1.0\nTag: {tag}\n")
                wheel.writestr(f"{name}.dist-info/RECORD", "")
    with tarfile.open(packages.dependencies(["hosts"], target, copy_compiled=False)) as archive:
        names = {name.removeprefix("./") for name in archive.getnames()}
    assert {"cryptography.riscv", "cffi.riscv", "click/core.py"} <= names
    assert not [name for name in names if name.endswith(".so") or name.startswith("boto")]
