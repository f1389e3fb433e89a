"""The hosts that the simulated clouds boot."""

import base64
import gzip
import os
import subprocess

import pytest
import yaml

from support import eventually, require, tool
from testbed.bed import new_key
from testbed.cloud import LAPTOP, Image, Instance, Rule, SimulatedCloud, schema_errors, why_no_cloud

UNIT = """
[Service]
Environment=WORD=up
ExecStart=/bin/sh -c 'echo ${WORD} $GPULAUNCH_METADATA_ENDPOINT >>/var/lib/boots; exec sleep 900'
Restart=always
[Install]
WantedBy=multi-user.target
"""


class Plain(SimulatedCloud):
    name = "aws"

    def __init__(self, bed):
        super().__init__(bed, {"r": ["a", "b"]}, [])
        self.admitted = [Rule(LAPTOP, "tcp", 22, 22)]
        self.host_key = new_key(bed.folder / "host_key")

    def rules(self, instance):
        return self.admitted

    def give_role(self, instance):
        """This cloud has no roles."""

    def add(self, subnet="172.31.0.0/20", config=None, **options):
        private = (self.bed.folder / "host_key").read_text()
        config = {
            "ssh_keys": {"ed25519_private": private, "ed25519_public": self.host_key},
            "ssh_authorized_keys": [self.bed.public_key],
            **(config or {}),
        }
        address = self.private_address(subnet)
        instance = Instance(address, "r", "a", "t", "spot", address, **options)
        instance.user_data = "#cloud-config\n" + yaml.safe_dump(config)
        instance.public_ip = self.public_address()
        self.bed.known_hosts.write_text(f"* {self.host_key}\n")
        self.launch([instance])
        self.settle()
        assert not self.bugs, self.bugs[0]
        return instance


@pytest.fixture
def plain(bed):
    require(not why_no_cloud(), why_no_cloud())
    with Plain(bed) as cloud:
        yield cloud
    assert not cloud.bugs


def ssh(instance, command, status=0, address=None, wait=30):
    target = f"{instance.image.user}@{address or instance.public_ip}"
    argv = ["ssh", "-oBatchMode=yes", f"-oConnectTimeout={wait}", target, command]
    done = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert status in (None, done.returncode), done.stderr
    return (done.stdout + done.stderr).strip()


def test_user_data_is_applied_once_and_services_start_on_each_boot(plain):
    packed = base64.b64encode(gzip.compress(UNIT.encode())).decode()
    unit = {"path": "/etc/systemd/system/x.service", "content": packed, "encoding": "gz+b64"}
    config = {
        "write_files": [unit],
        "bootcmd": ["echo boot >>/usr/local/order"],
        "runcmd": ["echo run >>/usr/local/order", ["systemctl", "enable", "--now", "x"]],
    }
    instance = plain.add(config=config)
    boots = instance.host.disk / "var/lib/boots"
    assert ssh(instance, "cloud-init status --wait; systemctl is-active x").endswith("\nactive")
    eventually(lambda: boots.exists() and boots.read_text())
    ssh(instance, "sudo reboot", None)
    eventually(lambda: boots.read_text() == "up http://127.0.0.1:8169\n" * 2)
    assert ssh(instance, "cat /usr/local/order").split() == ["boot", "run", "boot"]
    assert not plain.problems()


def test_what_the_stand_ins_do_not_know_is_a_problem(plain):
    instance = plain.add(config={"packages": ["git"]})
    ssh(instance, "sudo systemctl mask x", 1)
    assert [line.split(": ")[1] for line in plain.problems()] == [
        "cloud-config key packages is not simulated",
        "systemctl mask x is not simulated",
    ]


@pytest.mark.parametrize("action, state", [("stop", "stopped"), ("terminate", "terminated")])
def test_a_shutdown_ends_that_host_as_the_request_said(plain, action, state):
    instance, other = plain.add(on_shutdown=action), plain.add(image=Image("root"))
    assert "authentication" in ssh(instance, "poweroff", 1)
    ssh(instance, "sudo shutdown -h now", None)
    eventually(lambda: instance.state == state)
    assert ssh(other, "id -un") == "root"


def test_a_host_has_only_stand_ins_and_its_own_files(plain):
    instance = plain.add(image=Image(pytorch=True))
    names = "{,/usr}/{bin,sbin}/{systemctl,systemd,shutdown,poweroff,reboot,halt,init,telinit}"
    assert set(ssh(instance, f"readlink -e {names}", None).split()) == {"/usr/bin/systemctl"}
    assert "host's manager" in ssh(instance, "cat /usr/bin/systemctl")
    assert ssh(instance, "ls /usr/lib/systemd; find /dev -type b") == ""
    bounding_set = int(ssh(instance, "sudo grep CapBnd /proc/self/status").split()[1], 16)
    assert not bounding_set & 1 << 22  # CAP_SYS_BOOT
    assert ssh(instance, "sudo touch {/etc,/usr/bin,/var/lib,}/of-a-host") == ""
    assert not any(os.path.exists(f"{p}/of-a-host") for p in ("/etc", "/usr/bin", "/var/lib", ""))
    find = "from importlib.util import find_spec as f; print(bool(f('torch')), f('gpulaunch'))"
    assert ssh(instance, f'. /opt/pytorch/bin/activate; python -c "{find}"') == "True None"


def test_the_host_key_can_be_replaced(plain, bed):
    instance = plain.add()
    key = "/etc/ssh/ssh_host_ed25519_key"
    replace = f"rm {key}*; ssh-keygen -qt ed25519 -N '' -f {key}; systemctl reload ssh"
    bed.known_hosts.write_text("* " + ssh(instance, f'sudo sh -ec "{replace}"; cat {key}.pub'))
    eventually(lambda: ssh(instance, "echo in", None) == "in")


def test_only_what_the_rules_admit_gets_in(plain):
    one, two = plain.add(), plain.add("172.31.16.0/20")
    knock = f"timeout {{}} bash -c 'head -c3 </dev/tcp/{two.private_ip}/22'"
    assert one.public_ip not in ssh(one, "ip address")
    assert "unreachable" in ssh(one, "true", 255, one.private_ip)
    ssh(one, knock.format(0.5), 124)
    plain.admitted.append(Rule(one.private_ip))
    plain.update_network()
    assert ssh(one, knock.format(30)) == "SSH"
    address, two.public_ip = two.public_ip, None
    plain.update_network()
    assert "timed out" in ssh(two, "true", 255, address, wait=1)
    plain.admitted.clear()
    plain.update_network()
    assert "timed out" in ssh(one, "true", 255, wait=1)


def test_the_metadata_service_wants_a_token_and_gives_notice(plain):
    instance = plain.add(tokens_required=True)
    instance.host.write(
        "ask.py",
        """if True:
        import os, urllib.request as web
        def ask(path, method="GET", **headers):
            url = os.environ["AWS_EC2_METADATA_SERVICE_ENDPOINT"] + "/latest/" + path
            headers = {"X-aws-ec2-metadata-" + k.replace("_", "-"): v for k, v in headers.items()}
            try:
                return web.urlopen(web.Request(url, None, headers, method=method)).read().decode()
            except web.HTTPError as error:
                return error.code
        token = ask("api/token", "PUT", token_ttl_seconds="60")
        path = "meta-data/spot/instance-action"
        print(ask(path), ask(path, token=token))
        """,
    )
    assert ssh(instance, "python3 ask.py") == "401 404"
    plain.notice(instance, 900)
    assert ssh(instance, "python3 ask.py").startswith('401 {"action": "terminate", "time": "2')
    plain.notice(instance, 0)
    eventually(lambda: (instance.state, instance.reason) == ("terminated", "reclaimed"))


def test_cloud_init_itself_judges_user_data():
    tool("cloud-init")
    assert schema_errors("#cloud-config\nruncmd: [ls]\n") == []
    assert "runcmd" in schema_errors("#cloud-config\nruncmd: ls\n")[0]
