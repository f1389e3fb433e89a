"""Unedited Trainer and Lightning scripts, stopped and resumed from outside."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from gpulaunch.cluster import machines
from gpulaunch.diagnosis import signatures
from gpulaunch.plan.facts import RunPaths
from gpulaunch.runs.record import latest_run
from supervisor.drill import Drill
from support import eventually, require

HERE = Path(__file__).parent
SAMPLES = HERE.parents[1] / "records/samples/3-auto-resume/auto-resume"
# A framework's script, the module that the hook waits for, and our module for it.
FRAMEWORKS = {
    "transformers": ("trainer_script.py", "transformers.trainer", "transformers"),
    "lightning": ("lightning_script.py", "lightning.pytorch.trainer.trainer", "lightning"),
    "pytorch_lightning": ("lightning_script.py", "pytorch_lightning.trainer.trainer", "lightning"),
}
SAVES_AT_EVERY_STEP = """
from gpulaunch_training.auto_resume import schedule
schedule.LEAST_SECONDS = schedule.TRAINING_PER_SAVE = 0
"""
full = pytest.mark.full


@dataclass
class Attempt:
    statuses: list[int]
    logs: list[str]  # By rank.
    folder: Path

    @property
    def said(self):
        return re.findall(r"gpulaunch: (.*)", self.logs[0])


def story(*logs):
    """What a rank trained and validated, in order, and the weights that it ended with."""
    return re.findall(r"^(?:batch|step|validation|weights) .*", "\n".join(logs), re.M)


class Framework:
    """Runs a framework's script with no launcher. Each attempt has a new working folder."""

    def __init__(self, name):
        self.name, _, age = name.partition("-")
        script, *modules = FRAMEWORKS[self.name]
        self.script = HERE / script
        env = {**os.environ, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", **OFFLINE}
        if age:
            oldest = Path(sys.prefix, "tools/oldest-frameworks")
            require(oldest.with_suffix(".done").exists(), "needs `scripts/test --full` run once")
            env["PYTHONPATH"] = str(oldest)
        command = [sys.executable, "-u", HERE / "forker.py", *modules]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.forker = subprocess.Popen(command, env=env, text=True, process_group=0, **pipes)

    def start_run(self, root):
        self.root, self.checkpoints, self.attempts = root, root / "checkpoints", 0

    def attempt(self, options, workers=1, stop_at=None, is_hooked=True, before="", env=None):
        """The last rank alone gets a stop file, when it has printed `stop_at`: (line, times)."""
        self.attempts += 1
        folder = self.root / f"attempt {self.attempts}"
        folder.mkdir()
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        requests = []
        for rank in range(workers):
            variables = {
                "GPULAUNCH_CHECKPOINT_DIR": self.checkpoints,
                "GPULAUNCH_LOG_DIR": folder,
                "GPULAUNCH_STOP_FILE": folder / f"stop-{rank}",
                **(torchrun_variables(rank, workers, port) if workers > 1 else {}),
                **(env or {}),
            }
            requests.append(
                {
                    "command": [str(self.script), json.dumps(self.options(options))],
                    "folder": str(folder),
                    "log": f"rank-{rank}.log",
                    "env": {name: str(value) for name, value in variables.items()},
                    "stop_at": stop_at if rank == workers - 1 else None,
                    "is_hooked": is_hooked,
                    "before": before,
                }
            )
        print(json.dumps(requests), file=self.forker.stdin, flush=True)
        statuses = json.loads(self.forker.stdout.readline())
        logs = [(folder / request["log"]).read_text() for request in requests]
        print(*logs, sep="\n")  # Shown if the test fails.
        return Attempt(statuses, logs, folder)

    def options(self, options):
        return {**options, "package": self.name} if self.name == "pytorch_lightning" else options

    def check_resumes(self, options, stops, workers=1):
        """Stop at each of these steps. All that is printed must be as in a plain run."""
        plain = self.attempt(options, workers, is_hooked=False)
        stops = [stop if isinstance(stop, tuple) else (stop, 1) for stop in stops]
        parts = [self.attempt(options, workers, (f"step {step}", n)) for step, n in stops]
        parts.append(self.attempt(options, workers))
        assert {status for part in (plain, *parts) for status in part.statuses} == {0}
        assert parts[0].said[0].startswith("auto-resume is on")
        for (step, _), part in zip(stops, parts, strict=False):
            assert part.said[-1] == f"auto-resume saved and stopped at step {step}"
        for rank in range(workers):
            assert story(*(part.logs[rank] for part in parts)) == story(plain.logs[rank])
        return plain, parts[-1]


OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}


def torchrun_variables(rank, workers, port):
    ours = {"PL_TRAINER_DEVICES": workers, "ACCELERATE_USE_CPU": "true"}
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": workers, "LOCAL_WORLD_SIZE": workers}
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "TORCHELASTIC_RUN_ID": "none"}
    return {**ours, **place, **meeting, "GROUP_RANK": 0}


@pytest.fixture(scope="module")
def load():
    """Returns the `Framework` of a name. Each is imported once for all tests."""
    loaded = {}
    yield lambda name: loaded.get(name) or loaded.setdefault(name, Framework(name))
    for framework in loaded.values():
        os.killpg(framework.forker.pid, signal.SIGKILL)
        framework.forker.communicate()


@pytest.fixture
def framework(request, load, tmp_path):
    chosen = load(request.param)
    chosen.start_run(tmp_path)
    return chosen


def on(*names):
    """Run a test on these frameworks, and under --full on the oldest releases too."""
    oldest = [pytest.param(f"{name}-oldest", marks=full) for name in names]
    return pytest.mark.parametrize("framework", [*names, *oldest], indirect=True)


def logs_of(job, rank):
    """What a rank printed in each attempt of the job's last run."""
    logs = latest_run(job).outputs.logs.glob(f"attempt-*/*-rank-{rank}.log")
    return [log.read_text() for log in sorted(logs)]


def ask_to_stop(drill, *command):
    """Start a command while the script pauses at step 8, and let it go on once it is asked."""
    eventually(lambda: "step 8" in drill.log(0) or drill.record.is_over, seconds=400)
    conns = machines.find("job")
    process = drill.cli.start(*command)
    stop_file = RunPaths(conns[0].facts, 1, 0).stop_file
    drill.wait(lambda: conns[0].agent.file_kinds([stop_file]) != [None])
    for conn in conns:
        conn.agent.write(f"{conn.facts.workdir}/go", b"")
        conn.close()
    return process


@pytest.mark.long
@pytest.mark.parametrize("framework", ["transformers", "lightning"], indirect=True)
def test_a_script_that_loses_machine_0_ends_as_if_undisturbed(framework, bed, cli):
    shutil.copy(framework.script, "train.py")
    options = {"pause": 8, "arguments": {}}
    if framework.name == "transformers":  # It also saves, in a folder that nothing protects.
        options["arguments"] = {"save_strategy": "steps", "save_steps": 5}
    bed.boot(2)
    where = ("--hosts", bed.hosts_file(), "--venv", sys.prefix, "--name", "job", "--detach")
    variables = [f"--env={n}={v}" for n, v in {"OMP_NUM_THREADS": 1, **OFFLINE}.items()]
    cli("run", *where, *variables, "--", "train.py", json.dumps(options))
    plain = framework.attempt({**options, "pause": None}, workers=2, is_hooked=False)

    drill = Drill(cli)
    preempt = ask_to_stop(drill, "preempt", "job", "--machine", 0, "--yes")
    shown = cli("attach", "job")
    assert preempt.wait() == 0 and drill.record.attempts == 2

    [step] = re.findall(r"auto-resume saved and stopped at step (\d+)", drill.log(0))
    assert f"auto-resume goes on from step {step}" in drill.log(1)
    assert "warning" not in shown.stderr and "weights" not in drill.log(0)
    for rank in range(2):
        assert story(*logs_of("job", rank)) == story(plain.logs[rank])
    assert story(plain.logs[0])[-1].startswith("weights") and "step 18" in plain.logs[0]


@pytest.mark.gpu
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("transformers", {"bf16": True}),
        ("transformers", {"fp16": True}),  # It has a loss scale to save.
        ("transformers", {"fsdp": True}),
        ("lightning", {"precision": "bf16-mixed"}),
        ("lightning", {"precision": "16-mixed"}),
        ("lightning", {"strategy": "fsdp"}),
    ],
    ids=str,
)
def test_a_script_on_gpus_that_loses_machine_0_ends_as_if_undisturbed(cli, name, arguments):
    shutil.copy(HERE / FRAMEWORKS[name][0], "train.py")
    run = ("run", "--machines", 2, *(f"--env={n}={v}" for n, v in OFFLINE.items()))
    options = {"arguments": arguments}
    cli(*run, "--name", "plain", "--no-auto-resume", "--", "train.py", json.dumps(options))
    cli(*run, "--name", "job", "--detach", "--", "train.py", json.dumps({**options, "pause": 8}))

    drill = Drill(cli)
    preempt = ask_to_stop(drill, "preempt", "job", "--machine", 0, "--yes")
    cli("attach", "job")
    assert preempt.wait() == 0 and drill.record.attempts == 2
    assert "auto-resume goes on from step" in drill.log(1) and "\non cuda\n" in drill.log(1)
    for rank in range(2):
        assert story(*logs_of("job", rank)) == story(*logs_of("plain", rank)) != []


@full
@pytest.mark.long
@pytest.mark.parametrize("framework", ["transformers"], indirect=True)
def test_a_cancelled_run_that_saves_in_the_checkpoint_folder_is_resumed(framework, cli):
    shutil.copy(framework.script, "train.py")
    saves = {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 1}
    options = {"arguments": {**saves, "output_dir": "{checkpoint_dir}"}}
    variables = [f"--env={n}={v}" for n, v in {"OMP_NUM_THREADS": 1, **OFFLINE}.items()]
    run = ("run", "--name", "job", "--machines", 2, *variables)
    cli(*run, "--detach", "--", "train.py", json.dumps({**options, "pause": 8}))
    plain = framework.attempt({}, workers=2, is_hooked=False)
    drill = Drill(cli)
    cancel = ask_to_stop(drill, "cancel", "job")
    assert cancel.wait() == 0
    eventually(lambda: drill.record.is_over)
    first = drill.log(0)
    cli(*run, "--resume", "--", "train.py", json.dumps(options))
    assert story(first, drill.log(0)) == story(plain.logs[0])


@on("transformers", "lightning")
def test_a_stop_in_an_epoch_or_at_its_end_leaves_no_trace(framework):
    framework.check_resumes({}, stops=[3, 11, 13, 14])


@full
@on("transformers", "lightning")
def test_all_ranks_stop_when_one_is_asked(framework):
    framework.check_resumes({}, stops=[2, 6, 9], workers=2)


@full
@pytest.mark.parametrize("framework", ["pytorch_lightning"], indirect=True)
def test_lightnings_other_name(framework):
    framework.check_resumes({}, stops=[13])


@full
@on("lightning")
@pytest.mark.parametrize(
    "options",
    [
        *({"loader": kind} for kind in ("generator", "persistent", "stream", "stateful")),
        {"arguments": {"max_epochs": -1, "max_steps": 30}},
        {"arguments": {"val_check_interval": 6, "limit_train_batches": 21}},
        {"arguments": {"reload_dataloaders_every_n_epochs": 1}},
    ],
    ids=str,
)
def test_lightnings_loaders_and_loops(framework, options):
    framework.check_resumes(options, stops=[3, 10, 11, 13, 15])


@full
@on("transformers")
@pytest.mark.parametrize(
    "options",
    [
        {"by_length": True},
        {"arguments": {"accelerator_config": {"use_seedable_sampler": False}}},
        {"arguments": {"max_steps": 30, "dataloader_num_workers": 1}},
        {"arguments": {"save_strategy": "epoch", "save_only_model": True}},
    ],
    ids=str,
)
def test_trainers_samplers_and_settings(framework, options):
    framework.check_resumes(options, stops=[3, 11, 13, 15])


@on("transformers")
@pytest.mark.parametrize("model", ["experts", "wrapper"])
def test_weights_that_trainer_would_not_load_back_are_resumed(framework, model):
    framework.check_resumes({"model": model, "arguments": {"max_steps": 4}}, stops=[2])


@pytest.mark.parametrize("framework", ["transformers"], indirect=True)
def test_trainer_goes_on_in_a_later_epoch_of_a_stream(framework):
    framework.check_resumes({"stream": True, "arguments": {"max_steps": 9}}, stops=[4, 7])


@on("transformers", "lightning")
def test_weights_that_the_script_has_frozen_stay_so(framework):
    framework.check_resumes({"freeze_at": 1, "arguments": {"max_steps": 4}}, stops=[2])


@on("transformers")
def test_trainers_best_checkpoint_and_patience_outlast_their_machine(framework):
    arguments = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2}
    arguments |= {"save_steps": 2, "load_best_model_at_end": True, "metric_for_best_model": "loss"}
    arguments |= {"greater_is_better": True, "learning_rate": 0.001}  # So that the best is early.
    plain, last = framework.check_resumes({"arguments": arguments, "patience": 4}, stops=[7])
    assert "step 33" not in plain.logs[0]
    assert (last.folder / "out/checkpoint-2/model.safetensors").exists()


@on("lightning")
def test_lightnings_best_checkpoint_outlasts_its_machine(framework):
    _, last = framework.check_resumes({"best": True}, stops=[13, 24])
    assert [path.name for path in last.folder.rglob("*.ckpt")] == ["epoch=0-step=11.ckpt"]


@on("transformers")
def test_trainers_own_saves_in_the_checkpoint_folder_stay_its_own(framework):
    arguments = {"output_dir": "$GPULAUNCH_CHECKPOINT_DIR", "num_train_epochs": 1}
    arguments |= {"save_strategy": "steps", "save_steps": 2, "save_total_limit": 2}
    framework.check_resumes({"arguments": arguments}, stops=[3])
    names = sorted(path.name for path in framework.checkpoints.glob("[_a-z]*"))
    assert names[0].startswith("_auto-resume-") and names[1:] == ["checkpoint-10", "checkpoint-11"]


@on("transformers", "lightning")
def test_a_loss_without_notice_costs_only_the_steps_since_a_timed_save(framework):
    """The script trains twice, and the loss comes in its second training."""
    short = {"max_steps": 4}
    options = {"trainings": 2, "arguments": short}
    plain = story(framework.attempt(options, is_hooked=False).logs[0])
    dies = SAVES_AT_EVERY_STEP + DIES_AT.format(line="step 3", times=2)
    assert framework.attempt(options, before=dies).statuses == [9]
    last = framework.attempt(options)
    assert last.said == [f"auto-resume goes on from step {step}" for step in (3, 2)]
    assert [line for line in story(last.logs[0]) if "step" in line] == [
        f"step {step}" for step in (4, 3, 4)
    ]
    assert story(last.logs[0])[-1] == plain[-1]
    assert len(list(framework.checkpoints.glob("_auto-resume-*"))) == 1  # Once training has ended.


DIES_AT = """
import builtins, os
lines = []
def print(*words):
    builtins.print(*words)
    lines.append(" ".join(map(str, words)))
    if lines.count({line!r}) == {times}:
        os._exit(9)
"""
RANK_0_HAS_NO_ROOM = """
import os, torch
def save(*arguments, **keywords):
    raise OSError(28, "No space left on device")
if os.environ["RANK"] == "0":
    torch.save = save
"""


@on("transformers", "lightning")
def test_a_save_that_fails_on_one_rank_does_not_stop_the_training(framework):
    before = SAVES_AT_EVERY_STEP + RANK_0_HAS_NO_ROOM
    done = framework.attempt({"arguments": {"max_steps": 2}}, workers=2, before=before)
    assert done.statuses == [0, 0] and "step 2\n" in done.logs[1]
    assert "could not save" in done.said[-1] and "No space left" in done.said[-1]
    assert not list(framework.checkpoints.iterdir())


RANK_1_FAILS_ONCE = """
import os
from gpulaunch_training import _folders
owner = {owner}
original = getattr(owner, {name!r})
def fail(path, *arguments, **keywords):
    if "checkpoints" not in str(path):
        return original(path, *arguments, **keywords)
    setattr(owner, {name!r}, original)
    raise OSError(28, "No space left on device")
if os.environ["RANK"] == "1":
    setattr(owner, {name!r}, fail)
    _folders.speaks_for_machine = lambda: True
"""


@pytest.mark.parametrize("framework", ["lightning"], indirect=True)
@pytest.mark.parametrize("place", ["_folders.Path.mkdir", "_folders.write_commit"])
def test_a_full_disk_before_or_after_the_writing_costs_only_that_save(framework, place):
    owner, _, name = place.rpartition(".")
    before = SAVES_AT_EVERY_STEP + RANK_1_FAILS_ONCE.format(owner=owner, name=name)
    done = framework.attempt({"arguments": {"max_steps": 2}}, workers=2, before=before)
    assert done.statuses == [0, 0] and all("step 2\n" in log for log in done.logs)
    assert "could not save" in done.said[1] and "rank 1: OSError(28" in done.said[1]
    assert not (done.folder / "auto-resume.risk").read_text().strip()
    resumed = framework.attempt({"arguments": {"max_steps": 2}}, workers=2)
    assert resumed.said == ["auto-resume goes on from step 1"]


PUSHES_TO_NOWHERE = """
import huggingface_hub, pathlib, transformers, types
def upload_folder(*_, folder_path, ignore_patterns, **__):
    folder = pathlib.Path(folder_path)
    files = [str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()]
    kept = huggingface_hub.utils.filter_repo_objects(files, ignore_patterns=ignore_patterns)
    print("uploads", *kept)
huggingface_hub.HfApi.upload_folder = transformers.trainer.upload_folder = upload_folder
train = transformers.Trainer.train
def train_and_push(trainer):
    train(trainer)
    trainer.hub_model_id, trainer.push_in_progress = "me/model", None
    trainer.create_model_card = lambda **_: None
    trainer.push_to_hub()
transformers.Trainer.train = train_and_push
"""


@pytest.mark.parametrize("framework", ["transformers"], indirect=True)
def test_a_push_to_the_hub_leaves_the_saves_out(framework):
    arguments = {"output_dir": "$GPULAUNCH_CHECKPOINT_DIR", "max_steps": 2}
    before = SAVES_AT_EVERY_STEP + PUSHES_TO_NOWHERE
    done = framework.attempt({"arguments": arguments}, before=before)
    [uploads] = re.findall("^uploads .*", done.logs[0], re.M)
    assert "model.safetensors" in uploads and "auto-resume" not in uploads
    assert list(framework.checkpoints.rglob("optimizer.pt"))


TESTS_ON_RANK_0 = """
import importlib, lightning.pytorch as pl, os
from gpulaunch_training import _lightning_defaults
os.environ["LOCAL_RANK"] = "0"
_lightning_defaults.adapt_trainer(importlib.import_module(pl.Trainer.__module__))
fit = pl.Trainer.fit
def fit_and_test(trainer, model, loader, held_out):
    fit(trainer, model, loader, held_out)
    if trainer.is_global_zero:
        alone = pl.Trainer(devices=1, logger=False)
        print("worlds", trainer.world_size, alone.world_size)
        assert alone.world_size == 1  # Or it would hang.
        alone.validate(model, held_out)
pl.Trainer.fit = fit_and_test
"""


@on("lightning")
def test_a_trainer_of_one_device_on_rank_0_waits_for_no_other_machine(framework):
    env = {"PL_TRAINER_NUM_NODES": 2, "LT_NUM_NODES": 2, "PL_TRAINER_DEVICES": 1}
    options = {"arguments": {"max_steps": 1}}
    done = framework.attempt(options, 2, is_hooked=False, before=TESTS_ON_RANK_0, env=env)
    assert done.statuses == [0, 0] and "worlds 2 1\n" in done.logs[0]


@on("transformers", "lightning")
def test_another_world_size_is_refused_and_the_checkpoint_kept(framework):
    framework.attempt({}, workers=2, stop_at=("step 1", 1))
    saved = sorted(framework.checkpoints.rglob("*"))
    refused = framework.attempt({})
    assert refused.statuses == [1] and "batch " not in "".join(story(refused.logs[0]))
    assert "cannot go on: the checkpoint's world size is 2, and this run's is 1" in refused.logs[0]
    assert sorted(framework.checkpoints.rglob("*")) == saved
    assert "--fresh" in signatures.read(refused.logs[0].encode()).signature.hint


@pytest.mark.parametrize("framework", ["transformers", "lightning"], indirect=True)
def test_an_earlier_releases_save_is_resumed(framework, monkeypatch):
    sample = SAMPLES / framework.script.name.removesuffix("_script.py")
    monkeypatch.setattr(framework, "script", sample / "train.py")
    shutil.copytree(sample / "checkpoints", framework.checkpoints)
    plain, rest = framework.attempt({}, is_hooked=False), framework.attempt({})
    # Without the weights, whose last bits depend on the processor.
    assert story((sample / "printed.txt").read_text(), *rest.logs)[:-1] == story(*plain.logs)[:-1]


def left_alone(framework, arguments=None, **how):
    """Run a short training with a stop file, which nothing must heed. Return what was said."""
    options = {"arguments": {"max_steps": 3, **(arguments or {})}}
    done = framework.attempt(options, stop_at=("step 1", 1), **how)
    assert set(done.statuses) == {0} and "step 3\n" in done.logs[0]
    assert not framework.checkpoints.exists()
    return "\n".join(done.said)


@on("transformers", "lightning")
def test_a_run_that_may_change_its_size_is_left_alone_unless_it_has_a_save(framework):
    resizable = {"GPULAUNCH_RESIZABLE": "1"}
    assert "--machines MIN:MAX may change" in left_alone(framework, env=resizable)
    framework.attempt({}, stop_at=("step 1", 1))
    resumed = framework.attempt({}, stop_at=("step 2", 1), env=resizable)
    assert resumed.said[0] == "auto-resume goes on from step 1"


@on("transformers")
def test_a_trainer_whose_checkpoints_cannot_be_resumed_commits_none(framework):
    silent = "import transformers; transformers.Trainer._save_checkpoint = lambda *_: None"
    done = framework.attempt({"arguments": {"max_steps": 2}}, before=SAVES_AT_EVERY_STEP + silent)
    assert done.statuses == [0] and not list(framework.checkpoints.iterdir())
    assert "saves no trainer_state.json" in (done.folder / "auto-resume.risk").read_text()


@on("transformers", "lightning")
def test_scripts_that_look_after_themselves_are_left_alone(framework):
    assert left_alone(framework, env={"GPULAUNCH_AUTO_RESUME": "0"}) == ""
    assert left_alone(framework, env={"GPULAUNCH_STOP_SIGNAL": "SIGUSR1"}) == ""
    assert left_alone(framework, env={"GPULAUNCH_RESUME_ARGS": "1"}) == ""
    assert left_alone(framework, before="from gpulaunch_training import should_stop") == ""


@on("transformers")
def test_what_trainer_cannot_resume_gets_a_warning(framework):
    future = "import sys; sys.modules['transformers'].__version__ = '6.0.0'"
    assert "needs transformers 4.57 to 5.x, and this is 6.0.0" in left_alone(
        framework, before=future
    )
    assert "off, because auto_find" in left_alone(framework, {"auto_find_batch_size": True})


@on("lightning")
def test_what_lightning_cannot_resume_gets_a_warning(framework):
    past = "import lightning.pytorch as pl; pl.__version__ = '2.3.3'"
    assert "needs Lightning 2.4 to 2.x, and this is 2.3.3" in left_alone(framework, before=past)
    tuned = framework.attempt({"fine_tunes": True, "arguments": {"max_steps": 1}})
    assert tuned.statuses == [0] and "off, because BackboneFinetuning" in tuned.said[0]
    forking = {"strategy": "ddp_fork", "devices": 1}
    assert "forks its own processes" in left_alone(framework, forking)
