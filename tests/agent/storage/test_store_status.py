"""What `status` says of the checkpoint store."""

import shutil
from pathlib import Path

import pytest

from support import eventually


@pytest.mark.full
def test_the_store_protects_a_lone_machine(cli, s3, project, tmp_path):
    shutil.copy(Path(__file__).with_name("saver.py"), project)
    secrets = ("--secret", "AWS_ACCESS_KEY_ID", "--secret", "AWS_SECRET_ACCESS_KEY")
    how = ("--name", "job", "--checkpoint-store", "s3://bucket/runs", "--launcher", "none")
    cli("run", *how, *secrets, "--detach", "--", "python3", "saver.py", 2, 10, tmp_path / "go")
    found = eventually(lambda: cli.json("status", "job")["run"]["checkpoint"]["protected"])
    assert (found["commit"], found["store"], found["client"]) == ("1", True, False)
    assert any(found["generation"] in key for key in s3.keys("runs/"))
    assert "the store\n" in cli("why", "job").stdout
    (tmp_path / "go-1").touch()
    cli("attach", "job")
