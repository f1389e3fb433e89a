"""What a first launch can meet in a real account, and on a real image."""

import json
import threading
from pathlib import Path

import pytest

from gpulaunch.agent.exec import system
from gpulaunch.agent.host import disks
from gpulaunch.clouds import registry
from gpulaunch.clouds.rented import boot
from gpulaunch.clouds.rented.service import Recipe
from gpulaunch.diagnosis import signatures
from gpulaunch.errors import MachineError
from support import eventually, write
from testbed.cloud import Refusal

WATCHDOG = "gpulaunch-guard.service"


def up(cli, *options, **keywords):
    return cli("up", "job", "--cloud", "aws", "--yes", *options, **keywords)


@pytest.fixture
def first_policy(aws):
    """Enforce the policy that the first release documented, which users still have."""
    aws.policy = json.loads(Path(__file__).with_name("first_policy.json").read_text())
    aws.has_spot_role = False


def test_the_first_releases_policy_is_enough_even_with_equal_launch_indexes(
    cli, aws, first_policy, tmp_path
):
    aws.equal_launch_indexes = True
    options = ("--spot", "--instance-type", aws.large, "--role", "trainer", "--fast-disk")
    said = up(cli, *options, "--machines", 2).stderr
    assert cli("exec", "job", "--", "echo", "hello").stdout == "[m0-1] hello\n"
    assert sorted(i.tags["gpulaunch-index"] for i in aws.living()) == ["0", "1"]

    elsewhere = {"GPULAUNCH_HOME": str(tmp_path / "second computer")}
    said += cli("down", "job", "--cloud", "aws", env=elsewhere).stderr
    assert [name for _, name in aws.placement_groups if name.startswith("gpulaunch-released-")]
    said += cli("down", "job").stderr
    assert "not authorized" not in said and aws.leftovers() == []


@pytest.mark.full
def test_the_first_releases_policy_is_enough_for_every_other_command(cli, aws, first_policy):
    assert all(finding["ok"] for finding in cli.json("doctor", "--cloud", "aws"))
    assert cli.json("offers", "--cloud", "aws")[0]["price"]
    up(cli, "--reservation", aws.add_reservation(aws.small, aws.zones[0], 1))
    cli("stop", "job")
    cli("start", "job", "--yes")
    cli("down", "job")
    run = ("run", "--cloud", "aws", "--spot", "--machines", 2, "--launcher", "none", "--yes")
    assert "not authorized" not in cli(*run, "--", "true").stderr
    cli("gc", "--yes")
    assert aws.leftovers() == []


def test_a_boot_that_hangs_still_gets_its_watchdog_and_no_automatic_updates(cli, aws):
    aws.programs["boot-unit"] = "#!/bin/sh\nexec sleep 3600\n"
    assert "watchdog" not in up(cli).stderr
    host = aws.living()[0].host
    assert host.root(f"systemctl is-active {WATCHDOG} || true").strip() == "active"
    settings = host.root("apt-config dump")
    assert 'APT::Periodic::Enable "0"' in settings and 'DPkg::Lock::Timeout "600"' in settings


@pytest.mark.full
def test_a_watchdog_that_cannot_start_is_warned_of(cli, aws):
    aws.programs["boot-unit"] = "#!/bin/sh\nexec sleep 3600\n"
    aws.programs["../local/bin/systemctl"] = (
        '#!/bin/sh\ncase "$*" in *guard*) echo masked >&2; exit 1;; esac\n'
        'exec /usr/bin/systemctl "$@"\n'
    )
    assert "its watchdog did not start: masked" in up(cli).stderr


@pytest.mark.parametrize(
    ("reason", "remedy"),
    [("bad-key", "KMS"), pytest.param("disk-quota", "EBS", marks=pytest.mark.full)],
)
def test_a_death_that_is_the_accounts_fault_ends_the_search(cli, aws, reason, remedy):
    aws.die_while_starting(3, reason=reason)
    assert remedy in up(cli, status=3).stderr
    assert len(aws.called(aws.LAUNCH)) == 1 and aws.leftovers() == []


def test_the_free_plan_and_a_private_subnet_are_explained(cli, aws):
    subnet = aws.add_private_subnet(aws.zones[0])
    error = up(cli, "--subnet", subnet, status=3, env={"GPULAUNCH_BOOT_TIMEOUT": "2"}).stderr
    assert "no route to an internet gateway" in error and "--jump-host" in error
    assert not aws.called(aws.LAUNCH)
    aws.is_on_free_plan = True
    assert "paid plan" in up(cli, status=3).stderr


def test_a_new_instance_profile_is_waited_for_and_a_missing_one_explained(cli, aws):
    error = up(cli, "--role", "new", status=3, env={"GPULAUNCH_SETTLE_TIMEOUT": "1"}).stderr
    assert "aws iam create-instance-profile" in error
    aws.after_call.append(lambda c: c.action == aws.LAUNCH and aws.instance_profiles.add("new"))
    up(cli, "--role", "new")
    assert len(aws.living()) == 1


def test_more_machines_go_beside_a_full_placement_group(cli, aws):
    aws.are_placement_groups_full = True
    up(cli, "--instance-type", "g6.12xlarge", "--machines", 2)
    assert "outside the placement group" in up(cli, "--machines", 3).stderr
    assert [bool(i.details["placement"]) for i in aws.living()] == [True, True, False]
    assert len({instance.zone for instance in aws.living()}) == 1


def test_a_type_that_the_image_does_not_list_is_rented_only_by_name(cli, aws):
    for offline in ([], ["--dry-run"]):
        error = up(cli, "--gpus", "V100:8", *offline, status=2).stderr
        assert "not known to support p3dn.24xlarge" in error and "--instance-type" in error
    named = up(cli, "--instance-type", "p3dn.24xlarge", "--dry-run").stderr
    assert "not known to support p3dn.24xlarge" in named
    aws.set_price(0.01, type="p3dn.24xlarge")
    asked = cli("up", "job", "--cloud", "aws", "--gpus", 8, status=2).stderr
    assert "an hour" in asked and "p3dn" not in asked
    asked = cli("up", "job", "--cloud", "aws", "--instance-type", "p3dn.24xlarge", status=2).stderr
    assert "not known to support p3dn.24xlarge" in asked


@pytest.mark.full
def test_arm_types_have_an_image(cli, aws):
    assert "base-arm64" in up(cli, "--instance-type", "g5g.xlarge", status=2).stderr
    up(cli, "--instance-type", "g5g.xlarge", "--image", "base-arm64")
    assert aws.living()[0].type == "g5g.xlarge"


def test_refused_logins_stay_below_sshds_penalty():
    """sshd adds 5 s for each, lets that run down, and shuts the address out above 15 s."""
    penalties = [0.0]

    class Refusing:
        proxy = None

        def log_in(self, label):
            penalties.append(penalties[-1] + 5)
            raise MachineError("the key was refused")

    class Clock(threading.Event):
        def wait(self, seconds):
            penalties.append(max(0, penalties[-1] - seconds))
            return len(penalties) > 60

    with pytest.MonkeyPatch.context() as patch, pytest.raises(MachineError):
        patch.setattr(boot, "replace", lambda ssh, **_: ssh)
        boot._log_in(Refusing(), "machine 0", Clock())
    assert len(penalties) > 60 and max(penalties) < 15


def test_a_fast_data_disk_is_made_even_if_its_loading_rate_is_refused(aws):
    def create(call):
        if "VolumeInitializationRate" in call.params:
            raise Refusal("InvalidParameterValue", "The region has no more of that rate.")
        return {"VolumeId": "vol-1"}

    aws.api_create_volume = create
    recipe = Recipe("set", aws.zones[0], "snap-data", 200, is_fast=True)
    storage = registry.service("aws").storage(aws.region)
    assert storage.create_volume(recipe, {}, "token") == "vol-1"
    assert [call.params["Throughput"] for call in aws.called("CreateVolume")] == [1000, 1000]


def test_a_fork_that_fails_points_to_efas_huge_pages():
    log = b"Traceback (most recent call last):\n    os.fork()\nOSError: [Errno 12] Cannot allocate"
    found = signatures.read(log + b" memory\n").signature
    assert found.kind == "out_of_memory" and "FI_EFA_USE_HUGE_PAGE=0" in found.hint
    assert "EFA" not in signatures.hint_for("out_of_memory")


def test_the_images_nvme_service_is_waited_for_as_long_as_it_is_at_work(tmp_path, monkeypatch):
    disk = {"name": "/dev/null", "tran": "nvme", "model": "Amazon EC2 NVMe Instance Storage"}
    disk |= {"label": None, "fstype": None}

    def show(mountpoint):
        listing = json.dumps({"blockdevices": [disk | {"mountpoint": mountpoint}]})
        write(tmp_path / "new", f"#!/bin/sh\necho '{listing}'\n").chmod(0o755)
        (tmp_path / "new").replace(tmp_path / "lsblk")

    show(None)
    script = "#!/bin/sh\n: >$0.asked; echo 87 dlami-nvme.service start running\n"
    write(tmp_path / "systemctl", script).chmod(0o755)
    monkeypatch.setattr(system, "_PATH", str(tmp_path))
    monkeypatch.setattr(disks, "_IMAGE_SCRIPT", __file__)
    monkeypatch.setattr(disks, "_IMAGE_SECONDS", 0)
    found = []
    waiting = threading.Thread(target=lambda: found.append(disks._mount_local()), daemon=True)
    waiting.start()
    eventually(lambda: (tmp_path / "systemctl.asked").exists() or not waiting.is_alive())
    show("/opt/dlami/nvme")
    waiting.join()
    assert found == ["/opt/dlami/nvme"]
