import pytest

import gpulaunch


@pytest.fixture(params=["local", "hosts"])
def make_job(request, project):
    """`gpulaunch.make_job` for each cloud. Tests that use it are the contract of Job and Task."""
    bed = request.getfixturevalue("bed") if request.param == "hosts" else None

    def make(name="test", num_tasks=1, **options):
        if bed:
            bed.boot(num_tasks - len(bed.hosts))
            options["hosts"] = bed.hosts_file()
        return gpulaunch.make_job(name, num_tasks=num_tasks, cloud=request.param, **options)

    return make


@pytest.fixture
def task(make_job):
    return make_job().tasks[0]


@pytest.fixture
def job(make_job):
    return make_job(num_tasks=3)
