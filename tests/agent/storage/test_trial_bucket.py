"""The step of `doctor --trial` that uses a bucket, on a real S3 server."""

import re

import pytest

from testbed.cloud import gpus


@pytest.mark.full
def test_a_trial_writes_to_a_bucket_and_resumes_from_it(cli, aws, s3, project, monkeypatch):
    gpus.install(aws, monkeypatch)
    secrets = ("--secret", "AWS_ACCESS_KEY_ID", "--secret", "AWS_SECRET_ACCESS_KEY")
    trial = ("doctor", "--cloud", "aws", "--trial", "--image", "base", "--yes", *secrets)
    refused = cli(*trial, "--checkpoint-store", "s3://missing/own", status=2)
    assert "no bucket called missing" in refused.stderr and not aws.instances

    done = cli(*trial, "--checkpoint-store", "s3://bucket/own")
    assert re.search("^ok +bucket ", done.stdout, re.MULTILINE), done.stdout
    assert any(key.endswith("machine-1.bin") for key in s3.keys("own/trial-"))
    [report] = project.glob("gpulaunch-trial-*.txt")
    assert "s3://" not in report.read_text() and aws.leftovers() == []
