"""What is imported when, and what is public."""

import ast
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import grimp
import pytest

import gpulaunch
from gpulaunch import records
from support import tool, write

HEAVY = {"torch", "numpy", "paramiko", "cryptography", "rich"}
FOR_REAL_RUNS = {"http.client", "gpulaunch.runs.record", "gpulaunch.remote.channel"}


@pytest.mark.parametrize(
    ("arguments", "unwanted"),
    [
        (["--help"], HEAVY | {"yaml"}),
        (["run", "--dry-run", "--", "train.py"], HEAVY | FOR_REAL_RUNS),
        (["imagenet", "--dry-run"], HEAVY | FOR_REAL_RUNS),
    ],
)
def test_quick_commands_import_nothing_heavy(project, arguments, unwanted):
    write("train.py")
    command = [sys.executable, "-X", "importtime", "-m", "gpulaunch", *arguments]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    imported = {line.split("|")[-1].strip() for line in report.splitlines()}
    assert "click" in imported and not imported & unwanted


def test_only_a_call_imports_cloudpickle():
    program = "import sys, gpulaunch.api; sys.exit('cloudpickle' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_what_runs_on_the_machines_imports_only_itself_and_the_standard_library():
    root = Path(gpulaunch.__file__).parent
    paths = [*root.glob("agent/**/*.py"), *root.glob("common/**/*.py")]
    assert root / "agent/exec/commands.py" in paths
    for path in paths:
        package = ".".join(["gpulaunch", *path.relative_to(root).parts[:-1]])
        for node in ast.walk(ast.parse(path.read_text(), feature_version=(3, 8))):
            if isinstance(node, ast.Import):
                assert {n.name.split(".")[0] for n in node.names} <= sys.stdlib_module_names, path
            elif isinstance(node, ast.ImportFrom) and node.level:
                module = resolve_name("." * node.level + (node.module or ""), package)
                assert re.match(r"gpulaunch\.(agent|common)\b", module), path
            elif isinstance(node, ast.ImportFrom):
                assert node.module.split(".")[0] in sys.stdlib_module_names, path


def test_python_38_can_import_all_that_runs_on_the_machines(tmp_path):
    """Its syntax is not enough: a type alias such as `list[int]` fails only when it is run."""
    for package in ("agent", "common"):
        shutil.copytree(Path(gpulaunch.__file__).with_name(package), tmp_path / "shipped" / package)
    modules = [
        path.relative_to(tmp_path).with_suffix("") for path in tmp_path.glob("shipped/**/*.py")
    ]
    program = "".join(f"import {'.'.join(module.parts)}\n" for module in modules)
    subprocess.run(
        [f"{tool('python38')}/bin/python3", "-S", "-c", program], cwd=tmp_path, check=True
    )


def test_no_modules_import_each_other_in_a_cycle():
    """Imports inside functions count too."""
    graph = grimp.build_graph("gpulaunch", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    TopologicalSorter(imports).prepare()  # Raises CycleError, which names the modules.


def test_every_public_name_exists():
    assert all(getattr(gpulaunch, name).__name__ == name for name in gpulaunch.__all__)


@pytest.mark.parametrize(("text", "message"), [('{"version": 99}', "later"), ("{", "damaged")])
def test_a_record_that_cannot_be_read_is_not_guessed_at(tmp_path, text, message):
    with pytest.raises(gpulaunch.GpulaunchError, match=message):
        records.read_record(write(tmp_path / "run.json", text))
