"""What is downloaded from a run, and what happens to machines that still hold results."""

import os
from pathlib import Path

import pytest

from support import tree, write


def run(cli, script, *options, **checks):
    return cli(
        "run", "--name", "r", "--launcher", "none", *options, "--", "bash", "-c", script, **checks
    )


def test_results_of_all_machines_are_merged_and_none_is_overwritten(cli):
    write("code.py", "as synced")
    write("edited.txt", "as synced")
    script = """
        printf $RANK >"$GPULAUNCH_CHECKPOINT_DIR/shard-$RANK"
        printf $RANK >"$GPULAUNCH_CHECKPOINT_DIR/state"
        ln -s state "$GPULAUNCH_CHECKPOINT_DIR/latest"
        printf same >"$GPULAUNCH_OUTPUT_DIR/config"
        mkdir -p __pycache__ ~/reports; touch __pycache__/x.pyc ~/reports/not-asked.txt
        if [ $RANK = 0 ]; then
            printf file >"$GPULAUNCH_OUTPUT_DIR/clash"; printf stray >config
            printf edited >edited.txt; printf table >~/reports/a.csv
        else
            mkdir clash; printf inner >clash/f
        fi
    """
    done = run(cli, script, "--machines", 2, "--collect", "~/reports/*.csv", "--collect", "nothing")
    assert tree("gpulaunch-runs/r/1/checkpoints") == {
        "shard-0": "0",
        "shard-1": "1",
        "state": "0",
        "latest": "0",
        "machine-1/state": "1",
    }
    assert os.readlink("gpulaunch-runs/r/1/checkpoints/latest") == "state"
    assert tree("gpulaunch-runs/r/1/outputs") == {
        "config": "same",
        "machine-0/config": "stray",
        "clash": "file",
        "machine-1/clash/f": "inner",
        "edited.txt": "edited",
        "a.csv": "table",
    }
    assert "warning: --collect nothing matched nothing" in done.stderr
    assert Path("edited.txt").read_text() == "as synced"


def test_machines_that_hold_results_are_not_released_silently(cli):
    script = "head -c 5000 /dev/zero | tee asked >large; printf x >small"
    done = run(cli, script, "--collect-limit", "1kB", "--collect", "asked")
    assert sorted(tree("gpulaunch-runs/r/1/outputs")) == ["asked", "small"]
    assert "machines are kept" in done.stderr and "workdir/large (5 kB)" in done.stderr
    assert "workdir/large" in cli("down", "r", status=2).stderr
    cli("cp", "r/0:large", ".")
    assert Path("large").stat().st_size == 5000
    cli("down", "r", "--yes")
    assert cli.json("ls") == []


def test_results_that_cannot_be_stored_keep_their_machines(cli, project):
    script = f'touch "$GPULAUNCH_CHECKPOINT_DIR/model" "{project}/out/checkpoints"'
    done = run(cli, script, "--output", "out", status=3)
    assert "runs/1 (not fetched: " in done.stderr
    assert cli.json("status", "r")["state"] == "idle"
    os.remove("out/checkpoints")
    cli("down", "r")
    assert Path("out/checkpoints/model").exists()


def test_the_copy_of_a_checkpoint_leaves_a_file_in_its_place_alone(cli, project):
    script = f"""
        printf mine >"{project}/out/checkpoints"; touch "$GPULAUNCH_CHECKPOINT_DIR/model"
        until [ -e "{project}/out/checkpoints.incomplete" ] ||
            grep -qrs "cannot copy the checkpoint" --include journal "{project}/.."
        do sleep .2; done
    """
    done = run(cli, script, "--output", "out", status=3)
    assert "runs/1 (not fetched: " in done.stderr
    assert Path("out/checkpoints").read_text() == "mine"
    os.remove("out/checkpoints")
    cli("down", "r")
    assert Path("out/checkpoints/model").exists()


@pytest.mark.full
def test_an_unfinished_run_is_resumed_or_passed_over_only_on_request(cli):
    show = 'cd "$GPULAUNCH_CHECKPOINT_DIR"; echo "has" $(ls) $(cat state 2>/dev/null)'
    assert "it has no runs" in run(cli, show, "--resume", status=2).stderr
    save = 'printf own-$RANK >"$GPULAUNCH_CHECKPOINT_DIR/state"; sleep .2; exit 1'
    run(cli, save, "--machines", 2, status=1)
    assert "--resume" in run(cli, show, status=2).stderr
    run(cli, show, "--resume", "--setup", "false", status=1)
    resumed = run(cli, show, "--resume", "--machines", 2).stdout
    assert "[m0 r0] has state own-0\n" in resumed and "[m1 r1] has state own-1\n" in resumed
    assert "[m0 r0] has\n" in run(cli, show).stdout
    run(cli, save, status=1)
    assert "[m0 r0] has\n" in run(cli, show, "--fresh").stdout


def test_output_folders_are_never_synced(cli):
    write("code.py")
    run(cli, "touch result", "--output", "first")
    run(cli, "touch result")
    plan = cli.json("run", "--dry-run", "--", "code.py")
    assert plan["sync"]["files"] == ["code.py"]


@pytest.mark.full
def test_resuming_again_and_again_never_mixes_in_a_stale_file(cli):
    step = """
        cd "$GPULAUNCH_CHECKPOINT_DIR"; mkdir -p machine-$RANK
        echo "model $(cat model 2>/dev/null)."
        for name in shard-$RANK machine-$RANK/own same-name $([ $RANK = 0 ] && echo model); do
            printf $RANK >>$name
        done
        [ $RANK = 1 ] || { rm -f step-*; touch step-$(cat model); }
    """
    run(cli, step, "--machines", 2)
    run(cli, step, "--machines", 2, "--resume")
    assert "[m1 r1] model 00.\n" in run(cli, step, "--machines", 2, "--resume").stdout
    assert tree("gpulaunch-runs/r/3/checkpoints") == {
        **dict.fromkeys(["model", "shard-0", "machine-0/own", "same-name"], "000"),
        **dict.fromkeys(["shard-1", "machine-1/own", "machine-1/same-name"], "111"),
        "step-000": "",
    }
    assert "no machine 1" in run(cli, "true", "--resume").stderr
    assert tree("gpulaunch-runs/r/4/checkpoints")["shard-1"] == "111"
    run(
        cli,
        '[ $RANK = 0 ] || printf new >"$GPULAUNCH_CHECKPOINT_DIR/model"',
        "--resume",
        "--machines",
        2,
    )
    assert tree("gpulaunch-runs/r/5/checkpoints")["model"] == "new"


def test_links_in_results_still_work_when_the_machines_are_gone(cli, tmp_path):
    script = """
        cd "$GPULAUNCH_CHECKPOINT_DIR"; mkdir "$GPULAUNCH_SCRATCH_DIR/big"
        printf one >step-1; ln -s "$PWD/step-1" latest
        printf two >"$GPULAUNCH_SCRATCH_DIR/big/w"
        ln -s "$GPULAUNCH_SCRATCH_DIR/big" folder; ln -s "$GPULAUNCH_SCRATCH_DIR/big/w" file
        ln -s /usr/share "$GPULAUNCH_OUTPUT_DIR/theirs"
    """
    run(cli, script, "--output", "out")
    assert tree("out/checkpoints") == {
        "step-1": "one",
        "latest": "one",
        "folder/w": "two",
        "file": "two",
    }
    assert os.readlink("out/outputs/theirs") == "/usr/share"
