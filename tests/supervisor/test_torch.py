"""Real training, whose weights must not show that machines were lost."""

import time
from pathlib import Path

import pytest

from supervisor.drill import instance, on
from support import CLOUDS, write
from testbed.aliyun.catalog import GPU_IMAGE

EXAMPLE = Path(__file__).parents[2] / "examples/resumable.py"
# The example, made to wait for its faults: a notice in the first epoch, a death in the third.
PAUSES = """\
        if worker.rank == 0:
            print(f"step {state.step - 1}")
        if (os.environ["GPULAUNCH_ATTEMPT"], state.step) in eval(sys.argv[1]):
            print("waiting")
            while not os.path.exists(os.environ["GPULAUNCH_STOP_FILE"]):
                time.sleep(0.02)
"""
DIGEST = """
digest = hashlib.sha256(b"".join(p.detach().cpu().numpy().tobytes() for p in net.parameters()))
print("weights", worker.device.type, digest.hexdigest())
"""
SHARDED = """
    import os, pathlib, sys, time
    import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    class Writer(dcp.FileSystemWriter):
        def finish(self, *arguments, **options):
            if (os.environ["GPULAUNCH_ATTEMPT"], step) == ("0", 2):
                print("waiting")  # All shards are closed, and there is no metadata yet.
                time.sleep(900)
            super().finish(*arguments, **options)

    dist.init_process_group("gloo")
    folder = pathlib.Path(os.environ["GPULAUNCH_CHECKPOINT_DIR"])
    weights = distribute_tensor(torch.arange(4.0), init_device_mesh("cpu", (2,)), [Shard(0)])
    done = max((int(path.name) for path in folder.iterdir()), default=0)
    if done:
        dcp.load({"weights": weights}, checkpoint_id=folder / str(done))
    print("starting after", done)
    for step in range(done + 1, 4):
        weights = weights * 2 + step
        dcp.save({"weights": weights}, storage_writer=Writer(folder / str(step)))
        while step == 1 and not os.path.exists(sys.argv[1]):
            time.sleep(0.02)
    print("weights", weights.full_tensor().tolist(), flush=True)
    dist.barrier()
    os._exit(0)
"""

_undisturbed = {}  # By the kind of device.


def weights(text):
    [digest] = {line.partition("weights ")[2] for line in text.splitlines() if "weights " in line}
    return digest


@pytest.mark.parametrize(
    "where",
    [
        "local",
        pytest.param("gpu", marks=pytest.mark.gpu),
        *(pytest.param(name, marks=pytest.mark.full) for name in CLOUDS),
    ],
)
@pytest.mark.long
def test_a_run_that_loses_machines_ends_with_the_same_bits(request, drill, where):
    text = EXAMPLE.read_text().replace("import os\n", "import hashlib, os, time\n")
    asking = "        if gt.should_stop():\n"
    write("train.py", text.replace(asking, PAUSES + asking) + DIGEST)
    common = ("--machines", 2, "--env", "OMP_NUM_THREADS=1", "--yes")
    device = "cuda" if where == "gpu" else "cpu"
    if device not in _undisturbed:
        shown = drill.cli("run", *common, "--launcher", "none", "--", "train.py", "[]").stdout
        _undisturbed[device] = weights(shown)
    assert _undisturbed[device].startswith(device)
    cloud = request.getfixturevalue(where) if where in CLOUDS else None
    if where == "aliyun":
        cloud.torch_images.add(GPU_IMAGE)
    # The simulated clouds leave torchrun out, since importing torch is most of this test's time.
    options = (*on(cloud), "--venv", "/opt/pytorch", "--launcher", "none") if cloud else ()
    pauses = "[('0', 20), ('1', 70)]"
    drill.cli("run", "--name", "job", *common, *options, "--detach", "--", "train.py", pauses)

    drill.wait(lambda: "waiting" in drill.log(0))
    cloud.notice(instance(cloud, 0), 120) if cloud else drill.preempt(0)
    drill.wait(lambda: "waiting" in drill.log(1))
    assert drill.steps() == list(range(70))
    drill.wait(lambda: drill.record.newest_generation.startswith("000001"))
    cloud.reclaim(instance(cloud, 0)) if cloud else drill.preempt(0, "--no-notice")

    assert weights(drill.cli("attach", "job").stdout) == _undisturbed[device]
    assert drill.log(2).split("step ")[1].split()[0] in ("32", "64")
    assert cloud.leftovers() == [] if cloud else drill.cli.json("ls") == []


@pytest.mark.full
def test_a_sharded_checkpoint_that_lost_a_machine_in_mid_save_is_not_restored(drill, tmp_path):
    write("train.py", SHARDED)
    options = ("--name", "job", "--machines", 2, "--launcher", "none", "--backup-limit", 0)
    drill.cli("run", *options, "--detach", "--", "train.py", tmp_path / "gate")
    drill.wait(lambda: drill.record.newest_generation)
    (tmp_path / "gate").touch()
    drill.wait(lambda: "waiting" in drill.log(0))
    time.sleep(3)  # Longer than other closed files need to count as settled.
    drill.preempt(1, "--no-notice")
    shown = drill.cli("attach", "job").stdout
    assert "starting after 1" in drill.log(1)
    assert weights(shown) == str([8.0 * n + 11 for n in range(4)])
