"""What is asked of AWS, and whole runs on it."""

import base64
import json
from pathlib import Path

import pytest

import gpulaunch
from support import eventually, write
from testbed.cloud import schema_errors

NO_NETWORK = {"AWS_ENDPOINT_URL": "http://127.0.0.1:9"}


def up(cli, *options, **keywords):
    return cli("up", "job", "--cloud", "aws", "--yes", *options, **keywords)


def launched(aws):
    return [call.params for call in aws.called("RunInstances") if not call.error][-1]


def slots(request):
    cards = request["NetworkInterfaces"]
    return [(c["NetworkCardIndex"], c["DeviceIndex"], c["InterfaceType"]) for c in cards]


def dry_launch(cli, *options):
    plan = cli.json("up", "job", "--cloud", "aws", "--dry-run", *options, env=NO_NETWORK)
    return next(r["parameters"] for r in plan["requests"] if r["action"] == "RunInstances")


def test_a_dry_run_needs_no_credentials_and_shows_requests_and_commands(cli, home):
    arguments = ("imagenet", "--machines", 16, "--cloud", "aws", "--dry-run")
    shown = cli(*arguments, env={**NO_NETWORK, "PYTHONPROFILEIMPORTTIME": "1"})
    assert "botocore" not in shown.stderr
    assert "needs --data, --synthetic-data or --schedule sample" in shown.stdout
    assert shown.stdout.count("--nnodes 16 --nproc-per-node 8") == 16
    assert "simplejpeg" in shown.stdout and "torch>=" not in shown.stdout  # The image has torch.
    plan = cli.json(*arguments, env=NO_NETWORK)
    actions = [request["action"] for request in plan["requests"]]
    assert all(f"# {action} in " in shown.stdout for action in actions)
    request = plan["requests"][actions.index("RunInstances")]["parameters"]
    assert (request["MinCount"], request["MaxCount"]) == (16, 16)
    assert request["InstanceMarketOptions"]["SpotOptions"]["SpotInstanceType"] == "one-time"
    assert [kind for *_, kind in slots(request)].count("efa-only") == 4
    assert "/opt/amazon/efa/lib" in plan["machines"][15]["env"]["LD_LIBRARY_PATH"]
    assert not (home / "aws").exists()


@pytest.mark.parametrize(
    "options, expected",
    [
        ("g6.12xlarge", [(0, 0, "efa")]),
        ("g6.12xlarge --no-efa", [(0, 0, "interface")]),
        ("g6.xlarge", [(0, 0, "interface")]),
        ("p5.48xlarge --efa-cards 1", [(0, 0, "efa")]),
        (
            "p5.48xlarge",
            [(0, 0, "interface"), (0, 1, "efa-only"), *((n, 0, "efa-only") for n in range(1, 32))],
        ),
        ("p6-b300.48xlarge", [(0, 0, "interface"), *((n, 0, "efa-only") for n in range(1, 17))]),
    ],
)
def test_every_network_card_of_the_type_is_used(cli, options, expected):
    request = dry_launch(cli, "--machines", 2, "--instance-type", *options.split())
    assert slots(request) == expected
    asks_for_address = "AssociatePublicIpAddress" in request["NetworkInterfaces"][0]
    assert asks_for_address == (len(expected) == 1)


def test_a_key_pair_of_the_users_is_named_in_the_request(cli, home):
    write(home / "config.yaml", "aws: {key_pair: mine}")
    assert dry_launch(cli)["KeyName"] == "mine"


def test_a_real_launch_sends_what_the_dry_run_shows(cli, aws):
    options = ("--machines", 2, "--instance-type", aws.large, "--spot", "--role", "trainer")
    options += ("--fast-disk", "--disk-size", "300GB", "--max-price", "$90")
    options += ("--ssh-range", "10.0.0.0/8,198.18.0.0/15")
    shown = cli.json("up", "job", "--cloud", "aws", "--dry-run", *options)["requests"]
    assert not aws.calls
    up(cli, *options)

    def agree(planned, sent):
        if isinstance(planned, dict):
            return planned.keys() == sent.keys() and all(agree(planned[k], sent[k]) for k in sent)
        if isinstance(planned, list):
            return len(planned) == len(sent) and all(map(agree, planned, sent))
        return planned == sent or "<" in str(planned)

    changes = [c for c in aws.calls if not c.action.startswith(("Describe", "Get"))]
    assert {call.action for call in changes} == {request["action"] for request in shown}
    for call in changes:
        # botocore adds a token of its own where the API takes one.
        sent = {k: v for k, v in call.params.items() if k != "ClientToken" or "Run" in call.action}
        planned = [r["parameters"] for r in shown if r["action"] == call.action]
        assert any(agree(parameters, sent) for parameters in planned), call
    request = launched(aws)
    assert request["MetadataOptions"]["HttpTokens"] == "required"
    assert request["BlockDeviceMappings"][0]["Ebs"] == {
        "VolumeType": "gp3",
        "VolumeSize": 300,
        "Iops": 16000,
        "Throughput": 1000,
        "VolumeInitializationRate": 300,
        "Encrypted": True,
        "DeleteOnTermination": True,
    }
    assert not schema_errors(base64.b64decode(request["UserData"]).decode())
    [group] = aws.do("DescribeSecurityGroups", GroupIds=request["NetworkInterfaces"][0]["Groups"])[
        "SecurityGroups"
    ]
    for way in ("IpPermissions", "IpPermissionsEgress"):  # EFA needs both.
        rules = [rule for rule in group[way] if rule["IpProtocol"] == "-1"]
        assert [p["GroupId"] for r in rules for p in r["UserIdGroupPairs"]] == [group["GroupId"]]
    assert len(aws.do("DescribeAddresses")["Addresses"]) == 2
    assert cli("exec", "job", "--", "echo", "hello").stdout == "[m0-1] hello\n"
    cli("down", "job")
    assert aws.leftovers() == []


@pytest.mark.long
def test_imagenet_runs_to_its_end_and_leaves_nothing(cli, aws):
    refused = cli("imagenet", "--cloud", "aws", "--yes", status=2)
    assert "--data, --synthetic-data or --schedule sample" in refused.stderr
    arguments = ("imagenet", "--cloud", "aws", "--machines", 2, "--schedule", "sample")
    unasked = cli(*arguments, status=2)
    assert "an hour" in unasked.stderr and "--yes" in unasked.stderr
    assert not aws.called("RunInstances")
    # Both machines are really this computer, so they would each claim all of its cores.
    threads = ("--env", "OMP_NUM_THREADS=1", "--", "--workers", 0)
    run = cli.json(*arguments, "--epochs", 1, "--yes", *threads)
    assert run["state"] == "succeeded" and run["released"] and run["result"]["epochs"] == 1
    assert Path(run["output"], "checkpoints/checkpoint.pt").exists()
    assert launched(aws)["InstanceType"] == "p4d.24xlarge"
    assert launched(aws)["InstanceMarketOptions"]["MarketType"] == "spot"
    assert aws.leftovers() == []


def test_too_few_addresses_stop_a_launch_before_it_rents(cli, aws):
    options = ("--machines", 6, "--instance-type", aws.large)
    error = up(cli, *options, status=3).stderr
    assert "6 in all, and 5 of the 5" in error
    assert "--efa-cards 1" in error and "--jump-host" in error and "L-0263D0A3" in error
    assert not aws.called("RunInstances") and aws.leftovers() == []
    up(cli, *options, "--efa-cards", 1)
    assert len(aws.living()) == 6 and not aws.called("AllocateAddress")


def test_too_few_vcpus_stop_a_launch_before_it_rents(cli, aws):
    aws.set_quota(100)
    error = up(cli, "--machines", 2, "--instance-type", "p4d.24xlarge", "--spot", status=3).stderr
    assert "192 spot vCPUs are needed" in error and "L-7212CCBC" in error
    assert not aws.called("RunInstances")


def test_each_machine_gets_a_host_key_of_its_own(cli, aws, bed):
    bed.configure_ssh("Host *\n  User other\n  Port 1")
    up(cli, "--machines", 2)
    first, second = aws.living()
    keys = [
        i.host.root("cat /etc/ssh/ssh_host_ed25519_key.pub").split()[1] for i in (first, second)
    ]
    assert keys[0] != keys[1] and not any(key in first.user_data for key in keys)
    # To the user's ssh, the address is an earlier machine's.
    bed.known_hosts.write_text(f"{first.public_ip} {bed.public_key}\n")
    theirs = bed.ssh_config.read_text(), bed.known_hosts.read_text()
    assert "me=ubuntu" in cli("ssh", "job", input="echo me=$USER\n").stdout
    assert theirs == (bed.ssh_config.read_text(), bed.known_hosts.read_text())
    config = write("config", cli("ssh-config", "job").stdout)
    assert "StrictHostKeyChecking yes" in config.read_text()

    second.host.root(f"cat >/etc/ssh/ssh_host_ed25519_key <<E\n{boot_key(second)}E")
    second.host.root("rm /etc/ssh/ssh_host_ed25519_key.pub; systemctl reload ssh; sleep 1")
    assert "host key" in cli("exec", "job", "--", "true", status=3).stderr


def boot_key(instance):
    line = next(line for line in instance.user_data.splitlines() if line.startswith("ssh_keys"))
    return json.loads(line.partition(":")[2])["ed25519_private"]


@pytest.mark.full
def test_a_job_grows_with_the_image_that_it_has(cli, aws):
    job = gpulaunch.make_job("job", cloud="aws", install_script="echo once >>installed")
    assert job.tasks[0].run("echo $VIRTUAL_ENV").strip() == "/opt/pytorch"
    image, zone = launched(aws)["ImageId"], job.tasks[0].zone
    aws.publish_images("20270101")
    aws.set_price(0.001, zone=aws.zones[-1])
    job = gpulaunch.make_job("job", num_tasks=3, install_script="echo once >>installed")
    assert job.read("installed") == ["once\n"] * 3
    assert (launched(aws)["ImageId"], launched(aws)["MinCount"]) == (image, 2)
    assert {instance.zone for instance in aws.living()} == {zone}
    gpulaunch.make_job("later", cloud="aws")
    assert launched(aws)["ImageId"] != image


@pytest.mark.full
def test_on_demand_machines_stop_and_start_and_spot_ones_say_why_not(cli, aws):
    up(cli, "--machines", 2, "--instance-type", aws.large)
    cli("exec", "job", "--", "echo kept >file")
    cli("stop", "job")
    [job] = cli.json("ls")
    assert (job["state"], job["billing"]) == ("stopped", "2 disks of stopped machines")
    assert "is stopped" in cli("exec", "job", "--", "true", status=3).stderr
    assert "an hour" in cli("start", "job", status=2).stderr
    cli("start", "job", "--yes")
    assert cli("exec", "job", "--", "cat", "file").stdout == "[m0-1] kept\n"

    cli("up", "cheap", "--cloud", "aws", "--spot", "--yes")
    assert "cannot be stopped" in cli("stop", "cheap", status=2).stderr
    assert len(aws.called("StopInstances")) == 1


def test_a_retired_type_gets_a_successor(cli):
    error = cli("up", "j", "--cloud=aws", "--instance-type=p3.16xlarge", "--dry-run", status=2)
    assert "retired" in error.stderr and "p4d.24xlarge" in error.stderr


@pytest.mark.parametrize("block", [False, True])
@pytest.mark.full
def test_a_reservation_is_used_where_it_is(cli, aws, block):
    reservation = aws.add_reservation("p5.4xlarge", aws.zones[1], 2, block=block)
    options = ("--reservation", reservation, "--instance-type")
    assert "is for p5.4xlarge" in up(cli, *options, aws.small, status=2).stderr
    assert "room for 2" in up(cli, *options, "p5.4xlarge", "--machines", 3, status=3).stderr
    up(cli, *options, "p5.4xlarge", "--machines", 2)
    assert {instance.zone for instance in aws.living()} == {aws.zones[1]}
    assert ("InstanceMarketOptions" in launched(aws)) == block


@pytest.mark.full
def test_an_identity_with_no_name_needs_an_owner(cli, aws):
    for identity in (
        "root",
        "arn:aws:sts::123456789012:assumed-role/ci/botocore-session-1798210000",
    ):
        aws.identity = identity
        assert "GPULAUNCH_OWNER" in up(cli, status=2).stderr
    assert not [call for call in aws.calls if call.action.startswith(("Create", "Run"))]
    up(cli, env={"GPULAUNCH_OWNER": "team"})
    assert aws.living()[0].tags["gpulaunch-owner"] == "team"


def test_a_lost_reply_makes_no_second_address(cli, aws):
    aws.lose_reply("AllocateAddress")
    up(cli, "--machines", 2, "--instance-type", aws.large)
    assert len(aws.addresses) == 2


def test_being_told_to_end_gives_the_machines_back(cli, aws):
    aws.sshd_delay = 1000
    launcher = cli.start("up", "job", "--cloud", "aws", "--yes")
    eventually(lambda: aws.called("RunInstances") and aws.calls[-1].action == "DescribeInstances")
    launcher.terminate()
    aws.hurry()
    assert launcher.wait() == 130 and aws.instances and aws.leftovers() == []
