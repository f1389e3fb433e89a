"""Lightning and Keras scripts that were written for Horovod, on two hosts."""

import shutil
import sys
from pathlib import Path

import pytest

import gpulaunch
from support import require

SCRIPTS = Path(__file__).with_name("frameworks")


@pytest.mark.long
@pytest.mark.parametrize(
    ("script", "packages", "backend"),
    [
        ("run_lightning.py", "lightning1", ""),
        ("run_keras.py", "keras3", "torch"),
        pytest.param("run_keras.py", "tensorflow", "tensorflow", marks=pytest.mark.full),
    ],
)
def test_two_hosts_train_as_one_process_would(bed, cli, project, script, packages, backend):
    folder = Path(sys.prefix, "tools", packages, "site-packages")
    require(folder.with_suffix(".done").exists(), f"needs {packages}, which scripts/test installs")
    env = {"PYTHONPATH": str(folder), "KERAS_BACKEND": backend}
    bed.boot(2)
    shutil.copytree(SCRIPTS, project / "code")
    job = gpulaunch.make_job("pool", hosts=bed.hosts_file())
    exports = " ".join(f"{name}={value}" for name, value in env.items())
    job.run(f"source {sys.prefix}/bin/activate; export {exports}")
    done = cli("python", f"code/{script}", env={**env, "GPULAUNCH_JOB": "pool"})
    assert done.stdout.endswith("trained alike on h1 h2\n")
