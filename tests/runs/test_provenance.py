"""A run records which code it had, and tells its workers and their trackers."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from gpulaunch.remote.selection import select
from gpulaunch.runs import provenance
from support import tree, write

NONE = ("run", "--launcher", "none")


def head(folder="."):
    return subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=folder, text=True).strip()


def commit_all(git):
    git("init")
    git("add", "-A")
    git("commit", "-m", "first")
    return head()


def test_the_commit_and_a_run_id_reach_the_workers_and_the_list_of_runs(cli, git):
    write(
        "train.py",
        """
        import json, os, subprocess, sys
        names = ("JOB_NAME", "RUN_ID", "GIT_COMMIT", "GIT_DIRTY")
        seen = [os.environ[f"GPULAUNCH_{name}"] for name in names]
        seen += [subprocess.getoutput("git rev-parse HEAD"), os.environ["WANDB_RUN_ID"]]
        print("seen", os.environ["RANK"], *seen)
        assert subprocess.getstatusoutput("git -C / rev-parse HEAD")[0] == 128
        with open(os.environ["GPULAUNCH_OUTPUT_DIR"] + "/result.json", "w") as file:
            json.dump({"note": "x", "loss": 0.25}, file)
        """,
    )
    commit = commit_all(git)
    assert cli.json("runs") == []
    cli(*NONE, "--", "train.py")
    write("notes.txt", "the key is hunter22\n")
    secret = {"env": {"KEY": "hunter22"}}
    done = cli(*NONE, "--machines", 2, "--secret", "KEY", "--", "train.py", "hunter22", **secret)

    clean, dirty = cli.json("runs")
    assert f"seen 0 train {dirty['id']} {commit} 1 {commit} {dirty['id']}\n" in done.stdout
    assert f"seen 1 train {dirty['id']} {commit} 1 {commit} {dirty['id']}-r1\n" in done.stdout
    assert (clean["commit"], clean["dirty"], clean["cost"]) == (commit, False, None)
    assert dirty["dirty"] and dirty["id"] != clean["id"] and dirty["result"]["loss"] == 0.25
    assert dirty["command"] == ["python", "train.py", "<secret:KEY>"]
    assert not Path(clean["output"], "changes.patch").exists()
    assert "+the key is ********\n" in Path(dirty["output"], "changes.patch").read_text()
    last = cli("runs", "train").stdout.splitlines()[-1].split()
    assert last[-6:-1] == ["succeeded", f"{commit[:7]}+", "loss=0.25", "python", "train.py"]
    assert "Did you mean train?" in cli("runs", "trian", status=2).stderr


def test_the_patch_rebuilds_the_synced_code_and_holds_nothing_private(project, git, tmp_path):
    for name in ("edited.py", "gone.py", "private/a.txt", "secrets.yaml", "../outside.py"):
        write(f"code/{name}", "old\n")
    write("code/.gitignore", "ignored.txt\n")
    write("code/.gpulaunchignore", "private\n")
    commit_all(git)
    git("config", "diff.noprefix", "true")
    git("config", "color.ui", "always")
    clone = shutil.copytree(project, tmp_path / "clone")
    for name in ("edited.py", "staged.py", "it's [new] é*.py", "tokenizer.py", "token.py"):
        write(f"code/{name}", "new\n")
    git("add", "code/staged.py")
    Path("code/gone.py").unlink()
    expected = tree("code")
    for name in ("ignored.txt", "private/a.txt", "private/b", ".env", "secrets.yaml", "../other"):
        write(f"code/{name}", "PRIVATE\n")
    write("code/weights.bin", "PRIVATE\0")
    write("code/large.txt", "PRIVATE\n" * 200_000)

    patch = tmp_path / "changes.patch"
    provenance.write_patch(provenance.checkout_of(select(Path("code"), 10**9)), [], patch)
    git("apply", str(patch), cwd=clone)
    assert tree(clone / "code") == expected
    assert "PRIVATE" not in patch.read_text() and "private" not in patch.read_text()
    assert "Left out (may hold credentials): 'code/.env'" in patch.read_text()


def test_the_patch_has_no_key_that_the_user_did_not_declare(project, git, tmp_path, monkeypatch):
    write("train.py", "old\n")
    commit_all(git)
    filler = "PRIVATE1" * 5
    texts = {
        "train.py": f"login('hf_{filler}')",
        "log.py": f'wandb.login(key="{filler}")',
        "job.yaml": f"env:\n  WANDB_API_KEY: {filler}",
        "account.json": '{"a": "-----BEGIN PRIVATE KEY-----"}',
        "track.sh": "URI=https://me:PRIVATE@example.com",
        "secrets/prod.yaml": "PRIVATE",
        "notes.txt": "use PRIVATE-word",
        "plain.py": "pad_token = tokenizer.eos_token\nkey = 'model.layers.0.weight'",
    }
    for name, text in texts.items():
        write(name, text + "\n")
    monkeypatch.setenv("DB_PASSWORD", "PRIVATE-word")
    patch = tmp_path / "changes.patch"
    provenance.write_patch(provenance.checkout_of(select(project, 10**9)), [], patch)
    assert "PRIVATE" not in patch.read_text()
    assert "+use ****" in patch.read_text() and "+pad_token = " in patch.read_text()


def test_a_folder_that_git_has_no_commit_for_has_none(project, git):
    write("ignored/train.py")
    write(".gitignore", "ignored\n")
    git("init")
    assert provenance.checkout_of(select(project, 10**9)) is None
    commit_all(git)
    assert provenance.checkout_of(select(project / "ignored", 10**9)) is None


@pytest.fixture
def restarted(cli, git, tmp_path):
    """Run a script that fails once after it has logged. Returns the commit and the run's id."""

    def run(script, **variables):
        write("train.py", script)
        commit = commit_all(git)
        flags = [f"--env={name}={value}" for name, value in variables.items()]
        cli(*NONE, "--max-restarts", 1, *flags, "--", "train.py")
        [listed] = cli.json("runs")
        assert listed["attempts"] == 2
        return commit, listed["id"]

    return run


@pytest.mark.full
def test_wandb_gets_one_id_in_all_attempts_and_leaves_the_scripts_other_runs_apart(
    restarted, tmp_path
):
    log = tmp_path / "seen"
    commit, run_id = restarted(
        """
        import json, os, wandb
        for options in ({}, {}, {"id": "mine"}):
            with wandb.init(**options) as run, open(os.environ["LOG"], "a") as log:
                print(json.dumps([run.id, run.settings.resume, run.settings.git_commit]), file=log)
        raise SystemExit(os.environ["GPULAUNCH_ATTEMPT"] == "0")
        """,
        LOG=log,
        WANDB_MODE="offline",
        WANDB_ERROR_REPORTING="false",
    )
    seen = [json.loads(line) for line in log.read_text().splitlines()]
    assert seen[0] == seen[3] == [run_id, "allow", commit]
    assert seen[2] == seen[5] == ["mine", None, commit]
    assert len({run[0] for run in seen}) == 4


@pytest.mark.full
def test_mlflow_goes_on_in_one_run_though_a_parameter_changes(restarted, tmp_path):
    log = tmp_path / "seen"
    commit, run_id = restarted(
        """
        import json, os, mlflow
        attempt = int(os.environ["GPULAUNCH_ATTEMPT"])
        with mlflow.start_run():
            mlflow.log_param("one", attempt)
            mlflow.log_params({"batch": attempt, f"only{attempt}": "x"})
            mlflow.log_metric("loss", 1.0, step=attempt)
            assert attempt
        [run] = mlflow.search_runs(output_format="list")
        steps = [m.step for m in mlflow.MlflowClient().get_metric_history(run.info.run_id, "loss")]
        with open(os.environ["LOG"], "w") as log:
            json.dump([run.info.status, steps, run.data.params, run.data.tags], log)
        """,
        LOG=log,
        MLFLOW_TRACKING_URI=f"file://{tmp_path}/mlruns",
        MLFLOW_ALLOW_FILE_STORE="true",
        MLFLOW_DISABLE_TELEMETRY="true",
    )
    status, steps, parameters, tags = json.loads(log.read_text())
    assert (status, steps) == ("FINISHED", [0, 1])
    assert parameters == {"one": "0", "batch": "0", "only0": "x", "only1": "x"}
    assert (tags["gpulaunch.run_id"], tags["mlflow.source.git.commit"]) == (run_id, commit)
