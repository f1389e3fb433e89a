"""Renewing keys and keeping code must not expose a key, repeat a request or lose a cancel."""

from pathlib import Path

import pytest

from gpulaunch import kept_code
from gpulaunch.clouds import keys, registry
from gpulaunch.clouds.aliyun.api import ApiError
from gpulaunch.clouds.aliyun.credentials import Credentials
from gpulaunch.clouds.aws.api import Api
from gpulaunch.clouds.handover import Key
from gpulaunch.clouds.rented.service import Unanswered
from gpulaunch.detached import spawn_detached
from gpulaunch.errors import CloudError, GpulaunchError
from gpulaunch.runs.handle import Run
from gpulaunch.runs.record import latest_run
from support import eventually


def test_kept_code_is_not_imported_from_a_path_that_another_user_can_make(tmp_path, monkeypatch):
    removed = kept_code._File(str(tmp_path / "removed.py"), b"print(__file__)", 0)
    (job := tmp_path / "job").mkdir()
    with monkeypatch.context() as patch:
        patch.setattr(kept_code, "_kept", {"kept": {"__main__.py": removed}})
        spawn_detached("kept", [], lock=job / "lock", log=job / "log")
    assert Path((job / "log").read_text().strip()).is_relative_to(job)
    assert sorted(path.name for path in job.iterdir()) == ["lock", "log"]


def test_a_fault_of_the_cloud_is_never_taken_for_a_refused_key():
    assert Api().is_bad_key(CloudError("refused", code="AuthFailure"))
    assert not Api().is_bad_key(Unanswered("failed", code="AuthFailure"))
    code = "InvalidSecurityToken.Expired"
    assert Credentials().is_bad_key(ApiError("ecs:RunInstances", code, "", 400))
    assert not Credentials().is_bad_key(ApiError("ecs:RunInstances", code, "", 500))


def test_a_source_that_fails_is_not_asked_at_every_request():
    class SignedOut:
        asked = 0

        def key(self, region):
            self.asked += 1
            if self.asked > 1:
                raise GpulaunchError("the sign-in has expired")
            return Key("id", "secret")

    source, renewer = SignedOut(), keys._Renewer("aws", "job", "1", pytest.fail)
    assert [renewer.signed(source, "r", lambda key: key.id) for _ in range(5)] == ["id"] * 5
    assert source.asked == 2


def test_a_run_is_cancelled_though_the_search_for_keys_is_interrupted(cli, monkeypatch):
    def interrupt(job, at_once):
        raise KeyboardInterrupt

    cli("run", "--name", "job", "--launcher", "none", "--detach", "--", "sleep", "60")
    record = latest_run("job")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(registry, "offer_keys", interrupt)
        Run(record).cancel()
    assert record.files.cancel.exists()
    eventually(lambda: record.files.load().state == "cancelled")
