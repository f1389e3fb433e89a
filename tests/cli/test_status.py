"""What `status` shows when it knows little."""

from click.testing import CliRunner

from gpulaunch.cli.commands.status import status
from gpulaunch.cluster import machines
from gpulaunch.errors import CloudError
from gpulaunch.runs.record import latest_run


def test_a_job_with_no_machines_or_runs_is_shown_while_its_cloud_is_down(project, monkeypatch):
    def require(name):
        raise CloudError("the cloud cannot be reached")

    monkeypatch.setattr(machines, "require", require)
    result = CliRunner().invoke(status, ["begun"], catch_exceptions=False)
    assert result.exit_code == 0
    assert "as they were last seen" in result.output and "released, 0 machines\n" in result.output


def test_a_damaged_record_is_named_and_the_machines_are_still_counted(cli):
    cli("run", "--name", "job", "--keep", "--launcher", "none", "--", "true")
    record = latest_run("job").files.record
    whole = record.read_bytes()
    record.write_bytes(b"")
    done = cli("status", "job")
    record.write_bytes(whole)
    assert "job: idle, 1 machine" in done.stdout and str(record) in done.stderr
