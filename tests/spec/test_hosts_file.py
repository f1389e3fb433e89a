from ipaddress import IPv4Interface
from types import SimpleNamespace

import pytest

from gpulaunch import UsageError
from gpulaunch.clouds.base import Request
from gpulaunch.clouds.hosts import network, survey
from gpulaunch.spec import hosts
from gpulaunch.spec.hosts import Host


def read(tmp_path, text, encoding="utf-8"):
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    return hosts.read(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("line", "host"),
    [
        ("gpu-1.example.org", Host("gpu-1.example.org")),
        ("me@10.0.0.1:2222", Host("10.0.0.1", "me", 2222)),
        ("me@[fd00::1]:22", Host("fd00::1", "me", 22)),
        ("fd00::1", Host("fd00::1")),
        ("a\tSLOTS = 4  max-slots=8", Host("a", slots=4)),
        ("a max_slots=8", Host("a", slots=8)),
        ("a:[0, 2]", Host("a", gpus=(0, 2))),
        ("a:2222:[0] address=10.1.0.1", Host("a", port=2222, gpus=(0,), address="10.1.0.1")),
        ("a gpus=3, 1", Host("a", gpus=(3, 1))),
    ],
)
def test_forms(line, host):
    assert hosts.parse(line) == host == hosts.parse(host.line)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_mpi_hostfile_with_comments_and_repeats(tmp_path, encoding):
    found = read(tmp_path, "# rack 1\r\na slots=2\r\n\r\n  b # spare\r\na\r\nb", encoding)
    assert found == [Host("a", slots=3), Host("b", slots=2)]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-oProxyCommand=x", "is not a host"),
        ("a;b", "is not a host"),
        ("a,b", "is not a host"),
        ("b:8", "write slots=8"),
        ("b:70000", "not an SSH port"),
        ("b c", "'c' is not an option"),
        ("b slots=0", "slots: expected a whole number"),
        ("b gpus=0,0", "different GPU numbers"),
        ("b:[0] gpus=1", "given twice"),
        ("b address=b", "octets"),
        ("a gpus=1,2", "named twice"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    with pytest.raises(UsageError, match=rf"hosts:2: .*{message}"):
        read(tmp_path, f"a gpus=0,1\n{line}")


def test_a_file_with_no_hosts(tmp_path):
    with pytest.raises(UsageError, match="names no hosts"):
        read(tmp_path, "# none yet\n")


def seen(ssh, wanted=None, **interfaces):
    everywhere = {"lo": "127.0.0.1/8", "docker0": "172.17.0.1/16"}
    pairs = [(name, IPv4Interface(text)) for name, text in (everywhere | interfaces).items()]
    return network.Seen("host", pairs, ssh, wanted)


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        ([seen(f"8.8.8.{n}", pub=f"8.8.8.{n}/24", ib0=f"10.1.0.{n}/24") for n in (1, 2)], "ib0"),
        ([seen(f"10.2.0.{n}", a=f"10.1.0.{n}/24", b=f"10.2.0.{n}/24") for n in (1, 2)], "b"),
        (
            [seen(f"10.{n}.0.1", own=f"10.{n}.0.1/24", both=f"10.9.0.{n}/24") for n in (1, 2)],
            "both",
        ),
        ([seen("127.0.0.1", eth0=f"10.{n}.0.1/24") for n in (1, 2)], "eth0"),
        ([seen("10.2.0.1", "10.1.0.1", a="10.1.0.1/24", b="10.2.0.1/24")], "a"),
    ],
)
def test_the_interface_between_machines(found, expected):
    assert {name for name, _ in network.choose(found)} == {expected}


def test_an_address_that_the_host_lacks_is_refused():
    with pytest.raises(UsageError, match="no interface of host has the address"):
        network.choose([seen("10.0.0.1", "10.0.0.9", eth0="10.0.0.1/24")])


def test_a_survey_that_takes_long_is_not_repeated_at_once(home, monkeypatch):
    now, asked = [0], []

    def ask(host):
        asked.append(host.host)
        now[0] += 60
        return None, {}

    monkeypatch.setattr(survey, "ask", ask)
    monkeypatch.setattr(survey, "time", SimpleNamespace(monotonic=lambda: now[0]))
    listed = survey.listed_hosts(Request(hosts=["a", "b", "c"]))
    for pause, count in [(0, 3), (4, 3), (4, 6)]:
        now[0] += pause
        survey.ask_all(listed)
        assert len(asked) == count
