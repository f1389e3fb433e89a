"""Scripts that save and load in their own way, and know nothing of gpulaunch."""

import re
import shlex
import shutil
from pathlib import Path

import pytest

import gpulaunch
from gpulaunch.agent.files import script_folder
from gpulaunch.common.checkpoints.file_names import can_resume_from, looks_like_checkpoint
from gpulaunch.common.run_folder import RunFolder
from gpulaunch.supervisor.checkpoints.unprotected import folder_of
from support import tree, write

# Like most tutorials: rank 0 saves, and every rank loads the file if it is there. A run only
# saves when it starts, so each attempt adds one to what it finds. The gate is the test's own.
LOOP = """
    import os, pathlib, sys, time

    path, gate = pathlib.Path(sys.argv[1]), sys.argv[2]
    resumes = "--resume" in sys.argv or "--if-there" in sys.argv and path.exists()
    count = int(path.read_text()) if resumes else 0
    files = sorted(os.listdir(path.parent)) if path.parent.exists() else None
    print("starts at", count, "with", files)
    if os.environ["RANK"] == "0":
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        with path.open("r+") as file:  # Not emptied first, as rank 1 may share the folder.
            file.write(str(count + 1))
            file.truncate()
    print("saved")
    ends = [gate] if "--never-stop" in sys.argv else [gate, os.environ["GPULAUNCH_STOP_FILE"]]
    while not any(map(os.path.exists, ends)):
        time.sleep(0.02)
"""
LOADS_BEST = """
    import os, pathlib, sys, time

    best, barrier = pathlib.Path(sys.argv[1]), pathlib.Path(sys.argv[2])
    if os.environ["RANK"] == "0":
        best.parent.mkdir(exist_ok=True)
        best.write_text("weights")
        barrier.touch()
    while not barrier.exists():
        time.sleep(0.02)
    print("loaded", best.read_text(), "and", open("given.txt").read())
"""
COMMON = ("--name", "job", "--machines", 2, "--launcher", "none", "--yes")


class Loop:
    def __init__(self, drill, gate):
        self.drill, self.gate = drill, gate
        write("loop.py", LOOP)

    def start(self, path, *options, script=()):
        self.gate.unlink(missing_ok=True)
        command = ("loop.py", path, self.gate, *script)
        self.drill.cli("run", *COMMON, *options, "--detach", "--", *command)

    def starts(self, attempt):
        """Wait for both ranks. Return the count at which each starts, and what files it sees."""

        def read():
            folder = self.drill.record.outputs.logs / f"attempt-{attempt}"
            texts = [path.read_text() for path in sorted(folder.glob("*rank*.log"))]
            found = [re.search(r"starts at (\d+) with (.*)\nsaved", text) for text in texts]
            return len(found) == 2 and all(found) and [(int(f[1]), eval(f[2])) for f in found]

        return self.drill.wait(read)

    def finish(self):
        self.gate.touch()
        self.drill.cli("attach", "job")
        assert "Traceback" not in self.drill.record.files.supervisor_log.read_text()
        return self.drill.record.outputs


@pytest.fixture
def loop(drill, tmp_path):
    return Loop(drill, tmp_path / "gate")


def test_a_script_with_its_own_folder_and_resume_flag_survives_and_then_starts_afresh(drill, loop):
    options = ("--checkpoint-dir", "my out/", "--resume-args", "--resume", "--keep")
    loop.start("my out/ckpt.pt", *options)
    assert loop.starts(0) == [(0, None)] * 2
    drill.preempt(0)
    assert loop.starts(1) == [(1, ["ckpt.pt"])] * 2
    outputs = loop.finish()
    assert tree(outputs.checkpoints) == {"ckpt.pt": "2"}
    assert tree(outputs.outputs) == {}
    assert "warn" not in drill.said
    kept = Path(drill.conn(0).facts.workdir, "my out/ckpt.pt")
    assert kept.read_text() == "2"

    loop.start("my out/ckpt.pt", *options, script=["--if-there"])
    assert loop.starts(0) == [(0, None)] * 2
    where = re.search(r"An earlier run left my out/ckpt.pt .* to (.*)\.\"", drill.said)[1]
    assert tree(where) == {"my out/ckpt.pt": "2"}
    loop.finish()

    loop.start("my out/ckpt.pt", *options, "--resume")
    assert loop.starts(0) == [(1, ["ckpt.pt"])] * 2
    assert tree(loop.finish().checkpoints) == {"ckpt.pt": "2"}


def test_the_working_folder_itself_can_hold_the_checkpoint_and_one_to_start_from(drill, loop):
    write("snapshot.pt", "10")
    write("src/other.pt", "synced")
    loop.start("snapshot.pt", "--checkpoint-dir", ".", script=["--if-there"])
    assert [count for count, _ in loop.starts(0)] == [10, 10]
    drill.wait(lambda: drill.record.newest_generation)
    drill.preempt(1, "--no-notice")
    assert loop.starts(1) == [(11, ["lockstep.py", "loop.py", "snapshot.pt", "src"])] * 2
    assert tree(loop.finish().checkpoints) == {"snapshot.pt": "12"}
    assert "looks like a checkpoint" not in drill.said


@pytest.mark.full
def test_an_unprotected_checkpoint_is_warned_of_rescued_and_never_resumed_from_alone(drill, loop):
    loop.start("runs/step-1/model.pt", "--collect-limit", 0, "--keep", script=["--if-there"])
    [risk] = drill.wait(lambda: drill.record.risks).values()
    assert "runs/step-1/model.pt on machine 0" in risk["text"]
    assert "--checkpoint-dir runs," in risk["remedy"]
    drill.preempt(1)
    assert loop.starts(1) == [(0, None)] * 2
    assert "all start without one" in drill.said
    drill.preempt(0)
    loop.starts(2)
    saved = tree(loop.finish().outputs)
    assert saved["attempt-1-machine-0/runs/step-1/model.pt"] == "1"
    assert saved["attempt-1-machine-0/set-aside/attempt-0/runs/step-1/model.pt"] == "1"
    assert drill.record.risks == {}
    assert drill.said.count("looks like a checkpoint") == 1

    loop.start("runs/step-1/model.pt", script=["--if-there"])
    assert loop.starts(0) == [(0, None)] * 2
    assert tree(re.search(r"An earlier run left .* find in (.*?)\.\\n", drill.said)[1])
    loop.finish()


def test_a_script_that_trains_until_its_machine_is_gone_has_its_last_save_rescued(drill, loop):
    loop.start("snapshot.pt", "--collect-limit", 0, script=["--never-stop"])
    drill.wait(lambda: drill.record.risks)
    conn, copy = drill.conn(0), drill.record.outputs.outputs / "attempt-0-machine-0/snapshot.pt"
    drill.cli.start("preempt", "job", "--machine", 0, "--yes")
    drill.wait(copy.exists)
    conn.agent.write(f"{conn.facts.workdir}/snapshot.pt", b"later")
    drill.wait(lambda: copy.read_text() == "later")
    assert drill.record.attempts == 1 and drill.record.policy_state.is_training
    conn.cloud.destroy(conn.machine)
    conn.close()
    assert [count for count, _ in loop.starts(1)] == [0, 0]
    drill.cli("cancel", "job", "--now")
    assert tree(copy.parent) == {"snapshot.pt": "later"}


def test_a_script_that_ignores_the_stop_file_has_its_outputs_rescued(drill):
    script = """
        mkdir -p out; echo 1 >out/ckpt.pt; echo sample >sample.txt
        cd "$GPULAUNCH_OUTPUT_DIR"; echo 0.9 >score.json
        exec 3>half.bin 4>train.log; echo half >&3; echo step >&4; echo up; sleep 900
    """
    options = ("--checkpoint-dir", "out", "--detach")
    drill.cli("run", *COMMON, *options, "--", "bash", "-c", script)
    drill.wait(lambda: "up\n" in drill.log(0))
    drill.cli.start("preempt", "job", "--machine", 0, "--yes")
    folder = drill.record.outputs.outputs / "attempt-0-machine-0"
    expected = {"sample.txt", "score.json", "train.log"}
    drill.wait(lambda: {path.name for path in folder.glob("*")} == expected)
    assert tree(folder) == {"sample.txt": "sample\n", "score.json": "0.9\n", "train.log": "step\n"}
    assert drill.record.attempts == 1 and drill.record.policy_state.is_training
    drill.cli("cancel", "job", "--now")


def test_a_copy_of_settings_and_plots_alone_is_not_shown_as_protected(drill):
    script = "mkdir out; touch out/config.json out/metrics.json out/loss.png ckpt.pt; sleep 900"
    drill.cli("run", *COMMON, "--checkpoint-dir", "out", "--detach", "--", "bash", "-c", script)
    drill.wait(lambda: drill.record.risks and "machines" in drill.record.copies)
    assert "UNPROTECTED  ckpt.pt on machine" in drill.cli("status", "job").stdout
    drill.cli("cancel", "job", "--now")


def test_a_restored_link_replaces_a_synced_one(tmp_path):
    for folder, step in (("restored", "step-9"), ("out", "step-1")):
        write(tmp_path / folder / step / "w", step)
        (tmp_path / folder / "latest").symlink_to(step)
    script_folder.move(["latest", "step-9/w"], str(tmp_path / "restored"), str(tmp_path / "out"))
    assert (tmp_path / "out/latest/w").read_text() == "step-9"


def test_absolute_links_move_with_the_saves_that_they_name(tmp_path):
    run, out = RunFolder(str(tmp_path / "run")), tmp_path / "out"
    Path(run.checkpoints).mkdir(parents=True)
    script_folder.link(run, str(out))
    write(out / "step-9/w", "nine")
    (out / "latest").symlink_to(out / "step-9")
    (out / "step-9/best").symlink_to(f"{run.checkpoints}/step-9/w")
    (out / "data").symlink_to(tmp_path)
    script_folder.unlink(run)
    moved = Path(run.checkpoints).rename(tmp_path / "downloaded")
    assert (moved / "latest/w").read_text() == (moved / "latest/best").read_text() == "nine"
    assert (moved / "data").readlink() == tmp_path


def test_ranks_that_each_save_their_own_part_resume_until_a_machine_is_replaced(drill):
    script = """
        echo attempt $GPULAUNCH_ATTEMPT has [$(cat shard-$RANK.pt)]
        echo $RANK >>shard-$RANK.pt; touch "$0/$GPULAUNCH_ATTEMPT-$RANK"
        case $GPULAUNCH_ATTEMPT in
            0) until [ -e "$0/0-0" -a -e "$0/0-1" ]; do sleep .02; done; exit 1;;
            1) sleep 900;;
        esac
    """
    (marks := Path("../marks").resolve()).mkdir()
    options = ("--max-restarts", 1, "--detach")
    drill.cli("run", *COMMON, *options, "--", "bash", "-c", script, marks)
    drill.wait(lambda: len(list(marks.glob("1-*"))) == 2 and "has" in drill.log(1))
    assert "attempt 1 has [0]" in drill.log(1)
    drill.preempt(1, "--no-notice")
    assert drill.cli("attach", "job").stdout.count("attempt 2 has []") == 2


@pytest.mark.full
def test_files_in_a_folder_that_is_not_the_jobs_are_never_moved(project, tmp_path):
    job = gpulaunch.make_job("job", num_tasks=2)
    for index, task in enumerate(job.tasks):
        (tmp_path / f"home-{index}").mkdir()
        task.run(f"cd {shlex.quote(str(tmp_path / f'home-{index}'))}")
    script = "[ $GPULAUNCH_ATTEMPT$RANK != 00 ] || { echo theirs >model.pt; exit 1; }"
    job.launch(["bash", "-c", script], launcher="none", max_restarts=1).wait()
    assert tree(tmp_path / "home-0") == {"model.pt": "theirs\n"}


@pytest.mark.full
def test_torchrun_resumes_from_the_scripts_own_folder(drill, loop):
    options = ("--launcher", "torchrun", "--checkpoint-dir", "out", "--resume-args", "--resume")
    loop.start("out/ckpt.pt", *options)
    loop.starts(0)
    drill.preempt(0)
    assert loop.starts(1) == [(1, ["ckpt.pt"])] * 2
    assert tree(loop.finish().checkpoints) == {"ckpt.pt": "2"}


def test_a_synced_checkpoint_that_one_machine_has_overwritten_is_sent_again(drill, loop):
    write("snapshot.pt", "10")
    loop.start("snapshot.pt", script=["--if-there"])
    loop.starts(0)
    drill.preempt(1, "--no-notice")
    assert [count for count, _ in loop.starts(1)] == [10, 10]
    assert tree(loop.finish().outputs)["set-aside/attempt-0/snapshot.pt"] == "11"


@pytest.mark.full
def test_a_lone_machine_restarts_from_its_own_files(cli):
    script = "test -e snapshot.pt || { touch snapshot.pt; exit 1; }"
    cli("run", "--launcher", "none", "--max-restarts", 1, "--", "bash", "-c", script)


@pytest.mark.full
def test_logs_and_settings_alone_are_nothing_to_resume_from(cli):
    write(
        "train.sh",
        """
        echo "attempt $GPULAUNCH_ATTEMPT got [$*]"
        mkdir -p out; echo {} >out/config.json; echo step >out/train.log
        test "$GPULAUNCH_ATTEMPT" = 0 || echo 1 >out/ckpt.pt
        test "$GPULAUNCH_ATTEMPT" = 2
        """,
    )
    options = ("--checkpoint-dir", "out", "--resume-args", "--from 'a b'", "--max-restarts", 2)
    shown = cli("run", "--launcher", "none", *options, "--", "train.sh").stdout
    assert re.findall(r"got \[(.*)\]", shown) == ["", "", "--from a b"]


@pytest.mark.full
def test_a_rehearsal_on_hosts_resumes_from_the_copy_and_leaves_nothing(bed, drill):
    hosts = bed.boot(2)
    before = [host.files() for host in hosts]
    loop = Loop(drill, Path("/nowhere"))
    options = ("--hosts", bed.hosts_file(), "--checkpoint-dir", "out", "--resume-args", "--resume")
    loop.start("out/ckpt.pt", *options)
    loop.starts(0)
    drill.preempt(0)
    assert loop.starts(1) == [(1, ["ckpt.pt"])] * 2
    drill.cli("cancel", "job")
    assert tree(drill.record.outputs.checkpoints) == {"ckpt.pt": "2"}
    assert [host.files() for host in hosts] == before


@pytest.mark.parametrize(("best", "folder"), [("best.pt", "."), ("out/best.pt", "out")])
@pytest.mark.sample("best.pt-.")
def test_a_file_that_only_rank_0_has_is_explained_and_the_remedy_works(cli, tmp_path, best, folder):
    write("train.py", LOADS_BEST)
    write("given.txt", "input")
    options = () if folder == "." else ("--checkpoint-dir", folder)
    command = ("--", "train.py", best)
    error = cli("run", *COMMON, *options, *command, tmp_path / "first", status=1).stderr
    assert f"{best} is on machine 0, and not on machine 1" in error
    assert f"--checkpoint-dir {folder} and --shared-dir" in error
    assert "error of the script" not in error

    options = ("--checkpoint-dir", folder, "--shared-dir", tmp_path / "nfs", "--fresh")
    shown = cli("run", *COMMON, *options, *command, tmp_path / "second").stdout
    assert shown.count("loaded weights and input") == 2
    [saved] = (tmp_path / "nfs").glob("gpulaunch/job/*/checkpoints/best.pt")
    assert saved.read_text() == "weights"


@pytest.mark.full
def test_a_shared_folder_is_resumed_from_by_a_replacement_and_by_the_next_run(
    drill, loop, tmp_path
):
    write("out/start.pt", "synced")
    options = ("--checkpoint-dir", "out", "--shared-dir", tmp_path / "nfs")
    options += ("--resume-args", "--resume")
    loop.start("out/ckpt.pt", *options)
    assert [count for count, _ in loop.starts(0)] == [0, 0]
    drill.preempt(0)
    assert loop.starts(1)[0][0] == 1
    loop.finish()
    loop.start("out/ckpt.pt", *options, "--resume")
    count, files = loop.starts(0)[0]
    assert count == 2 and "start.pt" in files
    loop.finish()


@pytest.mark.full
def test_a_folder_that_the_hosts_do_not_share_is_refused(bed, cli):
    bed.boot(2)
    options = ("--hosts", bed.hosts_file(), "--shared-dir", "~/nfs", "--launcher", "none")
    env = {"GPULAUNCH_NETWORK_TIMEOUT": "6"}
    error = cli("run", *options, "--", "true", status=2, env=env).stderr
    assert "~/nfs is not shared" in error and "machine 1" in error


@pytest.mark.full
def test_a_checkpoint_dir_that_is_a_link_or_a_file_is_refused_and_left_alone(cli, tmp_path):
    write(tmp_path / "elsewhere/ckpt.pt", "1")
    Path("out").symlink_to(tmp_path / "elsewhere")
    shutil.copy("out/ckpt.pt", "ckpt.pt")
    for folder, problem in [("out", "leads through a link"), ("ckpt.pt", "is a file")]:
        options = ("--launcher", "none", "--checkpoint-dir", folder)
        assert problem in cli("run", *options, "--", "true", status=2).stderr
    options = ("--launcher", "none", "--checkpoint-dir", "later", "--setup", "ln -s out later")
    assert "leads through a link" in cli("run", *options, "--", "true", status=2).stderr
    assert tree(tmp_path / "elsewhere") == {"ckpt.pt": "1"}


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        (("--checkpoint-dir", "/scratch/out"), "within the working folder"),
        (("--checkpoint-dir", "a/../../out"), "within the working folder"),
        (("--checkpoint-dir", "~/out"), "within the working folder"),
        (("--checkpoint-dir", "{checkpoint_dir}"), "not replaced here"),
        (("--resume-args", "--from 'a"), "No closing quotation"),
        (("--resume-args", "--resume"), "never reach the script"),
        (("--shared-dir", "nfs"), "starts with / or ~/"),
        (("--shared-dir", "/nfs", "--checkpoint-store", "s3://bucket"), "exclude each other"),
    ],
)
def test_options_that_cannot_work_are_refused_before_there_are_machines(cli, options, problem):
    assert problem in cli("run", *options, "--", "bash", "-c", "true", status=2).stderr


@pytest.mark.parametrize(
    ("path", "folder"),
    [
        ("snapshot.pt", "."),
        ("state.json", "."),
        ("checkpoint.pth.tar", "."),
        ("out-gpt2/ckpt.pt", "out-gpt2"),
        ("out/checkpoint-500/pytorch_model.bin", "out"),
        ("saves/global_step40/mp_rank_00_model_states.pt", "saves"),
        ("runs/a/100/__0_0.distcp", "runs/a"),
        ("outputs/2027-01-01/12-00-00/last.ckpt", "outputs"),
    ],
)
def test_common_checkpoints_are_recognised_with_a_folder_that_lasts(path, folder):
    assert looks_like_checkpoint(path) and can_resume_from(path)
    assert folder_of(path) == folder


@pytest.mark.parametrize(
    "path", ["train.bin", "result.json", "model.py", "best.png", "data/MNIST/training.pt"]
)
def test_other_files_are_not_taken_for_checkpoints(path):
    assert not looks_like_checkpoint(path)


@pytest.mark.parametrize(
    "path", ["log.txt", "train.log", "model_args.json", ".hydra/a.yaml", "ckpt.tmp", "data/raw.gz"]
)
def test_what_scripts_write_before_their_first_save_is_nothing_to_resume_from(path):
    assert not can_resume_from(path)
