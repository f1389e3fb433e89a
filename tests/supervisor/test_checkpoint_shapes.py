"""Checkpoint folders as real scripts keep them."""

import os
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpulaunch.agent.checkpoints import open_logs
from gpulaunch.agent.checkpoints.watcher import listing
from gpulaunch.common.polling import polls
from support import eventually

NONE = ("run", "--name", "job", "--launcher", "none")


def start(drill, script, *options):
    drill.cli(*NONE, "--detach", *options, "--", "bash", "-c", script)
    drill.wait(lambda: "up\n" in drill.log(0))


def test_an_open_log_of_any_name_does_not_hold_up_a_save(drill):
    script = """
        cd "$GPULAUNCH_CHECKPOINT_DIR"
        [ $GPULAUNCH_ATTEMPT = 0 ] || { echo has $(cat state) $(head -1 log.txt); exit; }
        exec 3>log.txt; echo whole >state; echo up
        while :; do echo step $((++n)) >&3; sleep .1; done
    """
    start(drill, script, "--machines", 2)
    eventually(lambda: drill.record.newest_generation, 30)
    drill.preempt(1, "--no-notice")
    done = drill.cli("attach", "job")
    assert done.stdout.count("has whole step 1\n") == 2 and "unconfirmed" not in done.stderr


@pytest.mark.parametrize(
    ("piece", "seconds", "was_saved", "is_log"),
    [
        (b"step 1\n", 6, False, True),
        (b"step 1\n", 3, False, False),
        (b"step 1\n", 600, True, False),
        (b"0.1 0.2\n" * 100_000, 6, False, False),
        (b"{\n", 60, False, False),
        (b"\x80\x02\n", 60, False, False),
        (b"\x80\x02\n", 130, False, True),
        (bytes(10_000_000), 130, False, False),
        (b"", 60, False, False),
        (b"", 130, False, True),
    ],
    ids=lambda value: repr(value[:8]) if isinstance(value, bytes) else None,
)
def test_a_file_that_may_be_a_save_is_no_log(
    tmp_path, monkeypatch, piece, seconds, was_saved, is_log
):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(open_logs, "time", clock)
    logs = open_logs.Logs(str(tmp_path), {})
    logs.note_saved(["file-1"] if was_saved else [])

    def look(later):
        clock.now += later
        logs.look(listing(str(tmp_path)), ["file-2"])
        return "file-2" in logs

    with open(tmp_path / "file-2", "wb", buffering=0) as file:
        for _ in range(4):
            file.write(piece)
            verdict = look(seconds / 3)
        assert verdict == is_log
    assert not look(10)


def test_a_slow_text_save_is_not_soon_taken_for_a_log(tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(open_logs, "time", clock)
    logs, names = open_logs.Logs(str(tmp_path), {}), ["weights.txt", "model_log.txt"]
    with open(tmp_path / names[0], "wb", 0) as save, open(tmp_path / names[1], "wb", 0) as log:
        for clock.now in range(0, 60, 10):
            for file in (save, log):
                file.write(b"0.1 0.2\n")
            logs.look(listing(str(tmp_path)), names)
    assert logs.recognized == {"model_log.txt"}


def test_threads_and_descriptors_do_not_grow_with_the_attempts(drill):
    script = """
        echo $GPULAUNCH_ATTEMPT >"$GPULAUNCH_CHECKPOINT_DIR/state"; echo up
        case $GPULAUNCH_ATTEMPT in 1|7)
            until [ -e "$GPULAUNCH_SCRATCH_DIR/go-$GPULAUNCH_ATTEMPT" ]; do sleep .05; done
        esac
        exit 1
    """
    start(drill, script, "--machines", 2, "--max-restarts", 7)

    def counts():
        """Of the supervisor, and of the machines' agents and run daemons together."""
        found = {"supervisor": [drill.supervisor()], "machines": []}
        for folder in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                is_ours = os.environ["GPULAUNCH_HOME"].encode() in (folder / "cmdline").read_bytes()
                if is_ours and (folder / "comm").read_text() == "gpulaunchd\n":
                    found["machines"].append(folder.name)
        assert found["machines"]
        return {
            (who, kind): sum(len(list(Path(f"/proc/{pid}").glob(f"{kind}/*"))) for pid in pids)
            for who, pids in found.items()
            for kind in ("task", "fd")
        }

    drill.wait(lambda: (drill.record.newest_generation or "").startswith("000001"))
    before = counts()
    for machine in (0, 1):
        drill.flag("go-1", machine)
    drill.wait(lambda: (drill.record.newest_generation or "").startswith("000007"))
    for _ in polls(10, pause=0.2, longest=0.2):
        if not (
            grown := {key: n - before[key] for key, n in counts().items() if n > before[key] + 1}
        ):
            break
    assert not grown


SHARDED = """
    cd "$GPULAUNCH_CHECKPOINT_DIR"
    [ $GPULAUNCH_ATTEMPT = 0 ] || { echo has */*; exit; }
    echo up
    for step in 1 2; do
        until [ -e "$GPULAUNCH_SCRATCH_DIR/$step" ]; do sleep .02; done
        mkdir step-$step; echo $step >step-$step/shard-$RANK
        [ $RANK$step != 02 ] || { cp -r step-1 best; rm -r step-1; }
    done
    sleep 900
"""


def test_what_rank_0_deletes_takes_no_file_of_another_machine_along(drill):
    start(drill, SHARDED, "--machines", 2)
    for step in "12":
        before = drill.record.newest_generation
        for machine in (1, 0):
            drill.flag(step, machine)
        drill.wait(lambda: drill.record.newest_generation != before)  # noqa: B023
    drill.preempt(1, "--no-notice")
    shown = drill.cli("attach", "job").stdout
    assert shown.count("has best/shard-0 step-1/shard-1 step-2/shard-0 step-2/shard-1\n") == 2
