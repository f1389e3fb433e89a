"""New jobs take the free hosts of a file first."""

import pytest

from gpulaunch.clouds import registry
from gpulaunch.clouds.base import Observer, Request
from gpulaunch.clouds.hosts import survey
from gpulaunch.errors import GpulaunchError
from support import write


def host_of(cli, name):
    return [task["host"] for task in cli.json("status", name)["tasks"]]


def test_two_runs_at_once_take_a_host_each_and_keep_it(bed, cli):
    names = [host.name for host in bed.boot(2)]
    options = ("--hosts", bed.hosts_file(), "--machines", 1, "--keep", "--launcher", "none")
    runs = [cli.start("run", "--name", name, *options, "--", "true") for name in "ab"]
    for run in runs:
        said = run.communicate()
        assert run.returncode == 0, said
    jobs = {host_of(cli, name)[0]: name for name in "ab"}
    assert sorted(jobs) == sorted(names)

    cli("down", jobs[names[0]])
    cli("run", "--name", jobs[names[1]], *options, "--", "true")
    assert host_of(cli, jobs[names[1]]) == [names[1]]


@pytest.mark.full
def test_the_dry_run_names_the_hosts_that_the_real_one_takes(bed, cli, home):
    first, second, third = (host.name for host in bed.boot(3))
    hosts = ("--hosts", bed.hosts_file())
    cli("up", "a", *hosts, "--machines", 1)
    write(home / "hosts/damaged/0/machine.json", "{")
    dry = cli("run", "--name", "b", *hosts, "--machines", 1, "--dry-run", "--", "true")
    note = f"so this one takes {second}."
    assert note in dry.stdout + dry.stderr
    assert note in cli("up", "b", *hosts, "--machines", 1).stderr
    (home / "hosts/damaged/0/machine.json").unlink()

    cli("up", "b", *hosts, "--machines", 2)
    assert host_of(cli, "b") == [second, third]
    assert f"shares {first} with a" in cli("up", "c", *hosts, "--machines", 1).stderr
    other = write("other.txt", f"{first}\n{third}\n")
    assert "in place of" in cli("up", "b", "--hosts", other, status=2).stderr


@pytest.mark.full
def test_a_host_with_a_stopped_job_comes_before_a_busy_one(bed, cli):
    bed.boot(2)
    for name in "ab":
        cli("up", name, "--hosts", bed.hosts_file(), "--machines", 1)
    cli("stop", "b")
    cli("up", "c", "--hosts", bed.hosts_file(), "--machines", 1)
    assert host_of(cli, "c") == host_of(cli, "b")


def test_a_dead_host_is_passed_over_while_the_file_has_others(bed, cli):
    alive = bed.boot(1)[0].name
    hosts = ("--hosts", write("hosts.txt", f"{alive}:2222\n{alive}\n"))
    assert "cannot reach" in cli("up", "a", *hosts, "--machines", 2, status=3).stderr
    assert f"Passing over {alive}:2222" in cli("up", "a", *hosts, "--machines", 1).stderr
    cli("up", "a", *hosts, "--machines", 1)
    assert host_of(cli, "a") == [alive]


def test_a_supervisor_is_spared_the_terminals_questions_only_while_the_answers_are_fresh(
    bed, monkeypatch
):
    [host] = bed.boot(1)
    cloud, request = registry.get("hosts"), Request(hosts=[host.name])
    previews = []
    for seconds in (-1, 3600):
        monkeypatch.setattr(survey, "_FRESH_SECONDS", seconds)
        previews.append(cloud.preview("job", request, online=True))
    (bed.bin / "ssh").write_text("#!/bin/sh\necho no way there >&2; exit 255\n")

    def create_in_a_new_process(seen):
        monkeypatch.setattr(survey, "_answers", {})
        for name, value in seen.variables.items():
            monkeypatch.setenv(name, value)
        return cloud.create("job", "id", request, Observer())

    with pytest.raises(GpulaunchError, match="no way there"):
        create_in_a_new_process(previews[0])
    [machine] = create_in_a_new_process(previews[1])
    cloud.forget(machine)
    assert machine.facts.address == host.address
