"""--checkpoint-dir, with the checkpoint kept in a store or on a shared file system."""

import re

import pytest

from gpulaunch.runs import protection
from gpulaunch.runs.record import DAEMON, STORE
from supervisor.drill import Drill, on

pytestmark = pytest.mark.full

# Each flag makes a save of many small files. A later attempt shows what it was given.
SCRIPT = """
    [ -z "$1" ] || { echo has $(ls out | wc -l) $(cat out/part-77.pt) $1; exit; }
    mkdir -p out; echo up
    for step in 1 2; do
        until [ -e "$GPULAUNCH_SCRATCH_DIR/$step" ]; do sleep .02; done
        for n in $(seq 100); do echo $step $n >out/part-$n.pt; done
    done
    sleep 900
"""


def start(cli, project, *options):
    (project / "train.sh").write_text(SCRIPT)
    drill = Drill(cli)
    own = ("--checkpoint-dir", "out", "--resume-args", "resumed", "--launcher", "none")
    cli("run", "--name", "job", *own, *options, "--yes", "--detach", "--", "train.sh")
    drill.wait(lambda: "up\n" in drill.log(0))
    return drill


def test_packed_files_come_back_from_a_store_that_has_failed_for_a_while(cli, s3, project):
    secrets = ("--secret", "AWS_ACCESS_KEY_ID", "--secret", "AWS_SECRET_ACCESS_KEY")
    drill = start(cli, project, "--checkpoint-store", "s3://bucket/runs", *secrets)
    s3.delete_bucket()
    drill.flag("1")
    risk = drill.wait(lambda: drill.record.risks.get(DAEMON + "store"))
    assert protection.assess(drill.record).reason == risk["text"]
    s3.client.create_bucket(Bucket="bucket")
    drill.wait(lambda: STORE in drill.record.copies and not drill.record.risks)
    drill.preempt(0, "--no-notice")
    assert "has 100 1 77 resumed\n" in cli("attach", "job").stdout
    assert "Downloading the checkpoint from s3://" in drill.said


@pytest.mark.usefixtures("disks")
def test_a_replacement_finds_the_folder_on_the_shared_file_system(cli, aws, project):
    aws.allow_nfs()
    drill = start(cli, project, *on(aws), "--shared-fs")
    drill.flag("1")
    [instance] = aws.living()
    saved = "cat /ncluster/gpulaunch/job/*/checkpoints/part-100.pt || true"
    drill.wait(lambda: re.match("1 100", instance.host.root(saved)))
    drill.wait(lambda: protection.assess(drill.record).protected)
    aws.reclaim(instance)
    assert "has 100 1 77 resumed\n" in cli("attach", "job").stdout
