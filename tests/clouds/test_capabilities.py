"""Clouds declare what they can do, and other code asks for nothing else."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import gpulaunch
from gpulaunch.clouds import registry
from gpulaunch.clouds.capabilities import CAPABILITIES
from gpulaunch.common import metadata
from gpulaunch.spec.rental import PAID_CLOUDS
from gpulaunch.spec.run import CLOUDS

ROOT = Path(gpulaunch.__file__).parent
# The metadata client speaks each cloud's own protocol.
MAY_KNOW_CLOUDS = ("clouds/", "spec/", "compat/", "common/metadata.py")
PUBLIC_MODULES = {
    "account",
    "base",
    "billing",
    "mirrored_jobs",
    "registry",
    "roles",
    "unlisted_hosts",
}


def leaks(source):
    """Return the lines that test a cloud's name, or reach behind the interface."""
    return [node.lineno for node in ast.walk(ast.parse(source)) if is_leak(node)]


def is_leak(node):
    match node:
        case ast.Compare(left, [operator, *_], others):
            # "hosts" is also a setting, which may be looked for among others.
            sides = others if isinstance(operator, ast.In | ast.NotIn) else [left, *others]
            values = [value for side in sides for value in getattr(side, "elts", [side])]
            return any(isinstance(v, ast.Constant) and v.value in CLOUDS for v in values)
        case ast.MatchValue(ast.Constant(value)):
            return value in CLOUDS
        case ast.ImportFrom(module, names):
            paths = [f"{module}.{alias.name}".split(".") for alias in names]
            inner = {path[path.index("clouds") + 1] for path in paths if "clouds" in path[:-1]}
            return bool(inner - PUBLIC_MODULES) or any("PAID_CLOUDS" in path for path in paths)
        case ast.Attribute(ast.Name("registry"), "rented" | "service"):
            return True
        case ast.Attribute(_, "PAID_CLOUDS"):
            return True
    return False


def test_no_other_code_asks_which_cloud_it_has():
    sources = {path.relative_to(ROOT).as_posix(): path for path in ROOT.rglob("*.py")}
    assert "runs/limits.py" in sources
    found = [
        f"{name}:{line}"
        for name, path in sources.items()
        if not name.startswith(MAY_KNOW_CLOUDS)
        for line in leaks(path.read_text())
    ]
    assert not found


@pytest.mark.parametrize(
    "source",
    [
        "spec.cloud != 'hosts'",
        "'aws' == cloud.name",
        "name in ('aws', 'aliyun')",
        "from ..spec.rental import PAID_CLOUDS",
        "from ..clouds.rented import ledger",
        "from ..clouds import local",
        "registry.rented(name)",
    ],
)
def test_each_way_of_asking_is_noticed(source):
    assert leaks(source)


def test_each_cloud_that_a_setting_can_name_has_capabilities():
    assert tuple(CAPABILITIES) == tuple(CLOUDS)
    assert registry.ACCOUNTS == PAID_CLOUDS
    for name in CLOUDS:
        assert registry.get(name).capabilities is registry.capabilities(name)


def test_asking_for_capabilities_imports_no_cloud():
    program = (
        "import sys; from gpulaunch.clouds import registry; registry.capabilities('aws'); "
        "print(*sys.modules)"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "gpulaunch.clouds.registry" in loaded
    assert not {"boto3", "gpulaunch.clouds.aws", "gpulaunch.clouds.rented"} & set(loaded)


def test_the_machines_of_every_rented_cloud_know_where_to_ask_for_a_notice():
    assert set(metadata.SERVICES) == set(registry.ACCOUNTS)
