"""The flags and the Python interface offer what the table of settings has."""

import inspect
import json
from dataclasses import fields, replace

import pytest

import gpulaunch
from gpulaunch import UsageError, records
from gpulaunch.cli.commands.run import run
from gpulaunch.runs.record import latest_run
from gpulaunch.spec import settings, table
from gpulaunch.spec.rental import Rental, RentalOptions
from gpulaunch.spec.run import RunSpec
from gpulaunch.spec.settings import TABLE


def keywords(function):
    return inspect.signature(function).parameters.keys() - {"self"}


def test_run_has_a_flag_for_each_row_with_a_section():
    flags = {option.name: option.help for option in run.params if option.name in TABLE}
    assert flags == {key: row.help for key, row in TABLE.items() if row.section != table.NO_FLAG}


def test_launch_takes_each_setting_of_a_run():
    from_the_job = {"name", "cloud", "hosts", "machines", "skip_setup"}
    from_the_config = {"sync_limit", "micromamba_source", "rclone_source", "uv_source"}
    from_the_config |= {"s3_endpoint", "oss_endpoint"}
    wanted = table.rows(RunSpec).keys() - from_the_job - from_the_config
    others = {"max_time", "max_cost", "min_machines", "output", "resume"}
    assert keywords(gpulaunch.Job.launch) == wanted | others


@pytest.mark.parametrize("function", [gpulaunch.make_job, gpulaunch.make_task])
def test_making_a_job_takes_each_setting_of_a_rental(function):
    own = {"instance_type": "instance_type", "image": "image_name"}  # As ncluster names them.
    own |= {"disk_size": "disk_size", "spot": "spot"}
    assert set(own.values()) <= keywords(function)
    assert RentalOptions.__annotations__.keys() == table.rows(Rental).keys() - own.keys()
    assert table.rows(Rental).keys() == {field.name for field in fields(Rental)}


def test_launch_passes_its_keywords_on_with_plain_numbers_as_seconds_and_bytes(project):
    job = gpulaunch.make_job("units", cloud="local")
    given = {"collect_limit": 1234, "backup_limit": 5678, "recovery_timeout": 90, "max_restarts": 2}
    job.launch(["true"], launcher="none", hang_timeout="2m", **given).wait()
    spec = latest_run("units").spec
    assert {key: getattr(spec, key) for key in given} == given
    assert spec.hang_timeout == 120


def test_make_job_does_not_guess_the_unit_of_a_time(project):
    with pytest.raises(UsageError, match="max_time: expected a time"):
        gpulaunch.make_job("units", max_time=30)


def test_a_stored_spec_keeps_the_keys_of_a_later_release(project):
    spec = settings.run_spec(settings.resolve(settings.arguments(command="a.py 1", zone="a,b")))
    stored = json.loads(json.dumps(records.encode(spec)))
    assert "parcel" in stored
    for part in (stored, stored["command"], stored["rental"]):
        part["later"] = [1]
    found = records.decode(RunSpec, stored)
    assert found == spec
    assert records.encode(replace(found, name="b")) == stored | {"name": "b"}


def test_a_run_from_before_a_setting_goes_on_as_it_began(project):
    spec = settings.run_spec(settings.resolve(settings.arguments(command="a.py")))
    stored = records.encode(spec)
    assert records.decode(RunSpec, stored) == spec
    assert (stored.pop("auto_resume"), stored.pop("allow_missing_gpus")) == (True, False)
    earlier = records.decode(RunSpec, stored)
    assert (earlier.auto_resume, earlier.allow_missing_gpus) == (False, True)
