import pytest

import gpulaunch


@pytest.fixture(params=["local"])
def make_job(request, project):
    """`gpulaunch.make_job` for each cloud. Tests that use it are the contract of Job and Task."""

    def make(name="test", **options):
        return gpulaunch.make_job(name, cloud=request.param, **options)

    return make


@pytest.fixture
def task(make_job):
    return make_job().tasks[0]


@pytest.fixture
def job(make_job):
    return make_job(num_tasks=3)
