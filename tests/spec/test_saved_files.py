"""Files as people save and type them: the same values as the clean file, or its line and cause."""

import json
import os
from pathlib import Path

import pytest
import yaml

from gpulaunch import GpulaunchError, UsageError
from gpulaunch.clouds.aliyun import credentials
from gpulaunch.clouds.aws.service import AwsService
from gpulaunch.remote.selection import select
from gpulaunch.spec import hosts, schedule, settings
from gpulaunch.spec.hosts import Host
from support import write

pytestmark = pytest.mark.usefixtures("project")

SAVINGS = {
    "clean": str.encode,
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "joined files": lambda text: b"".join(p.encode("utf-8-sig") for p in text.splitlines(True)),
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "PowerShell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 big-endian": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "no last line end": lambda text: text.rstrip().encode(),
}
saved = pytest.mark.parametrize("save", SAVINGS.values(), ids=SAVINGS)

JOB = """\
cloud: aws
machines: 4
spot: false
disk_size: 500
max_cost: 1500
max_time: 90m
setup: |
  pip install \\
    numpy
env: {WORD: é}
command: train.py --tag 'a b'
"""
EMPTY_LISTS = dict.fromkeys(
    ("secret", "collect", "notify", "team_keys", "container_mount", "container_option"), ()
)
MEANT = {
    "cloud": "aws",
    "machines": 4,
    "spot": False,
    "disk_size": 500,
    "max_cost": 1500,
    "max_time": 5400,
    "setup": "pip install \\\n  numpy\n",
    "env": {"WORD": "é"},
    "command": ["train.py", "--tag", "a b"],
    **EMPTY_LISTS,
}
SCHEDULE = """\
workers: 8
arch: resnet18
data:
  - {epoch: 0, size: 128, batch: 256, rect_val: true}
rates:
  - {epochs: [0, 5], rate: 0.001}
"""
PHASES = ({"ep": 0, "sz": 128, "bs": 256, "rect_val": True}, {"ep": [0, 5], "lr": 0.001})


def put(name, content):
    path = write(name)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def job(content):
    return settings.resolve({}, put("job.yaml", content))


def sent():
    return [entry.path for entry in select(Path(), 10**9).entries if entry.path[0] != "."]


@saved
def test_each_kind_of_file_however_it_was_saved(save, home):
    assert job(save(JOB)) == MEANT
    assert schedule.load(str(put("own.yaml", save(SCHEDULE)))).phases == PHASES
    listed = hosts.read(put("hosts", save("me@a:2222 slots=4\n# é\nb\n")))
    assert listed == [Host("a", "me", 2222, slots=4), Host("b")]
    put(home / "config.yaml", save("cloud: aws\naws:\n  max_cost: 50\n"))
    assert settings.resolve({})["max_cost"] == 50
    config = {"Current": "a", "Profiles": [{"name": "a", "Region_Id": "cn-beijing "}]}
    put(os.environ["ALIBABA_CLOUD_CONFIG_FILE"], save(json.dumps(config, indent="\t")))
    assert credentials.default_region() == "cn-beijing"
    put(os.environ["AWS_CONFIG_FILE"], save("[default]\nREGION = 'eu-west-3' # Paris\n"))
    assert AwsService().default_region() == "eu-west-3"


@saved
@pytest.mark.parametrize("name", [".gpulaunchignore", ".gitignore"])
def test_an_ignore_file_however_it_was_saved(save, name):
    for path in ("key.pem", "café/a", "train.py"):
        write(path)
    put(name, save("*.pem\ncafé/\n"))
    assert sent() == ["train.py"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("key.pem\r\n".encode("utf-16"), ":1: git cannot read UTF-16"),
        (b"*.pyc\n" + "key.pem\r\n".encode("utf-16-le"), ":2: git cannot read UTF-16"),
        (b"*.pyc\rkey.pem\r", ":1: git cannot read lines that end in CR"),
    ],
)
def test_nothing_is_sent_past_a_gitignore_that_git_cannot_read(git, content, message):
    git("init")
    write("key.pem")
    put(".gitignore", content)
    with pytest.raises(UsageError, match=f"gitignore{message}"):
        sent()
    put(".gitignore", b"\xef\xbb\xbfkey.pem\r\nIcon\r\r\n# caf\xe9\n")
    assert sent() == []


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("machines: 4", 'MACHINES:\t"4"\t# tabs'),
        ("machines: 4", "machines: 04"),
        ("machines: 4", "machines: 4.0\xa0"),
        ("machines: 4", "machines: !!int 4"),
        ("machines: 4", "<<: [{machines: 4, spot: yes}, {machines: 9}]"),
        ("cloud: aws", "%YAML 1.1\n---\ncloud: AWS"),
        ("spot: false", "Spot: Off"),
        ("spot: false", "spot: 'NO'\nregion:\nlease: null"),
        ("disk_size: 500", "disk-size: 500GB"),
        ("disk_size: 500", "Disk_Size: 500\xa0GiB"),
        ("disk_size: 500", "disk_size: 500g"),
        ("max_cost: 1500", "max_cost: $1,500.00"),
        ("max_time: 90m", "max_time: 1h30m"),
        ("max_time: 90m", "max_time: 1.5 Hours"),
        ("install \\\n", "install \\  \n"),
        ("train.py --tag 'a b'", "train.py\n  --tag 'a b'\n...\n---"),
        ("train.py --tag 'a b'", '|\n  train.py \\ \n  --tag\t"a b"  \n'),
    ],
)
def test_a_job_file_however_it_was_typed(clean, typed):
    assert clean in JOB
    assert job(JOB.replace(clean, typed)) == MEANT


def test_a_schedule_however_it_was_typed():
    typed = """\
Workers:\t'8'
ARCH: ResNet-18
data: {<<: {Epoch: 0, size: 64}, size: 128.0, batch: "256", Rect-Val: on}
rates:
- epochs:
  - 0
  - 5
  rate: 1E-3
"""
    found = schedule.load(str(put("own.yaml", typed)))
    assert (found.workers, found.arch, found.phases) == (8, "resnet18", PHASES)
    assert schedule.load("4_Machines") == schedule.load("4-machines")


@pytest.mark.parametrize("has_libyaml", [True, False])
def test_what_a_program_wrote_is_read_back(monkeypatch, has_libyaml):
    if not has_libyaml:
        monkeypatch.delattr(yaml, "CBaseLoader")
    setup = "pip install " + " ".join(f"package{n}" for n in range(40))
    plain = {"setup": setup, "env": {"A": "“a”\xa0b\n", "B": "null"}, "max_cost": None}
    for text in (yaml.safe_dump(plain), json.dumps(plain)):
        assert job(text) == {"setup": setup, "env": plain["env"], **EMPTY_LISTS}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        *(
            (f"machines: {text}", "machines: expected a whole number")
            for text in ("1,000", "1.000", "1e3", "1_000", "0x10", "2-4", ".inf", "\uff14", "٤")
        ),
        *(
            (f"max_cost: {text}", "max_cost: expected an amount .* account's currency")
            for text in ("1,2345", "12,50", "1.000,50", "1 000", "¥50", "€50", "nan", "inf", "1e3")
        ),
        ("max_cost: 1.500", "max_cost: the point could mark .* 1.5 or 1500"),
        ("disk_size: 1.000GB", "disk_size: the point could mark .* 1 or 1000"),
        ("sync_limit: 1,5GB", "sync_limit: expected a size"),
        ("max_price: 1,212", "max_price: expected an amount"),
        ("max_time: 1h30", "max_time: expected a time"),
        ("max_cost:", "max_cost: the value is missing"),
        ("max_time: #12h", "max_time: the value is missing"),
        ("ssh_range: []", "ssh_range: expected an IPv4 range"),
        ("ssh_range: [[a]]", "ssh_range: expected one value"),
        ("Max-Cost: 5\nmax_cost: 50", None),
        ("gpus: 0,1", "gpus: expected a GPU"),
        ("---\nmachines: 2", "a second document"),
        ("<<: x", "<<: expected an alias"),
        ("setup: ! grep -q a b", "setup: YAML takes ! for a tag"),
        ("setup: !!binary aGk=", "setup: YAML takes !!binary for a tag"),
        ("collect: *logs", r"collect: YAML takes \*logs for an alias"),
        ("collect: *.pt", r"(?s:.*)starts with one of \*"),
        ("collect: logs, plots", "collect: this would be one path"),
        ("collect:\n  logs\n  plots", "collect: this would be one path"),
        ("setup:\n  pip install a\n  pip install b", "setup: YAML makes one command"),
        ("setup: pip install a\n  ls", "setup: YAML makes one command"),
        (f"setup:\n  pip install {'abc ' * 16}\n  pip install b", "setup: YAML makes one command"),
        (f"setup:\n  pip install {'abc ' * 30}\n  ./build all", "setup: YAML makes one command"),
        ("setup: >\n  pip install a\n  pip install b", "setup: YAML makes one command"),
        ('setup: "cd a\n  make"', "setup: YAML makes one command"),
        ("command:\n  python a.py\n  python b.py", "command: YAML makes one command"),
        ("command: >-\n  python a.py\n  python b.py", "command: YAML makes one command"),
        ("command: A=1 a.py", "command: the command cannot set A"),
        ("command: []", "command: there is no command"),
        ("command: a.py \\\n  --lr 1", r"command: YAML joins these lines"),
        ("command: >\n  a.py \\\n  --lr 1", r"command: YAML joins these lines"),
        ('command: a.py "`date`"', "command: no shell reads"),
        ("env:\n  A=1\n  B=2", "env: this would be one variable"),
        ("env: {Max_Cost: 50}", "Max_Cost: this key is indented"),
        ("env: {A: “x”}", r"A: .*U\+201C"),
        ("env: {A: x\u200b}", r"A: .*U\+200B \(zero width space\)"),
        ("command: a.py --tag “a b”", r"command: .*U\+201C"),
        ("command: a.py \u2013lr 1", r"command: .*U\+2013 \(en dash\)"),
        ("setup: |\n  pip\xa0install a", r"setup: .*no-break space"),
        ("\xa0\xa0spot: no", ".*no-break space"),
        ("# a\u2028spot: no", r"this is not plain text: .*line separator"),
        ("spot\uff1ano\nmachines: 2", r"(?s:.*)full-width colons"),
        ('workdir: "C:\\code"', r"(?s:.*)single quotes"),
        ("region: [a, b\nspot: no", "while parsing a flow sequence"),
    ],
)
def test_what_could_be_misread_is_refused_with_its_line_and_cause(line, cause):
    with pytest.raises(UsageError, match=f"job.yaml:2: {cause}" if cause else ":3: .*twice.*:2"):
        job(f"name: a\n{line}\n")


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        (">-\n  pip install\n  numpy\n  scipy", "pip install numpy scipy"),
        (">-\n  python -m\n  pip install a &&\n  make", "python -m pip install a && make"),
        (">-\n  cd a\n\n  make", "cd a\nmake"),
        ("|-\n  cd a\n  make", "cd a\nmake"),
    ],
)
def test_set_up_lines_that_are_joined_or_kept_as_meant(typed, meant):
    assert job(f"setup: {typed}")["setup"] == meant


def test_gpus_and_places_in_other_spellings():
    found = job("gpus: H100x8\nregion: US_East_1\nzone: us_east_1a")
    assert (found["gpus"], found["region"]) == ("H100:8", ("us-east-1",))
    assert found["zone"] == ("us-east-1a",)
    assert job("gpus: RTX4090")["gpus"] == "RTX4090"
    assert hosts.parse("a slots=\"2\" gpus='0,1'") == Host("a", slots=2, gpus=(0, 1))


def test_typography_that_is_meant_is_kept():
    setup = "echo '“a”\xa0b' it\u2019s 1 \u2013 2 # “c”\ncat <<E\n“d” \\ \nE"
    assert settings.resolve(settings.arguments(setup=setup))["setup"] == setup
    assert job("env: {A: '“x”'}")["env"] == {"A": "“x”"}


def test_set_up_text_from_a_windows_file():
    found = settings.resolve(settings.arguments(setup="\ufeffcd a\r\nmake\r\n"))
    assert found["setup"] == "cd a\nmake\n"


def test_python_values_of_any_fitting_type():
    found = settings.resolve(settings.arguments(collect={b"logs"}, max_cost=1.125, lease=False))
    assert (found["collect"], found["max_cost"], found["lease"]) == (("logs",), 1.125, None)


def test_a_limit_of_the_config_can_be_lifted(home):
    write(home / "config.yaml", "max_cost: 50\nmax_price: 3.060")
    assert job("max_cost: off").items() >= {"max_cost": None, "max_price": 3.06}.items()


def test_a_config_that_would_be_passed_over_is_refused(home):
    write(home / "config.yml", "max_cost: 50")
    with pytest.raises(UsageError, match=r"config.yml is not read.*\n.*config.yaml"):
        job("")
    (home / "config.yaml").symlink_to("moved")
    with pytest.raises(UsageError, match=r"cannot read .*config.yaml"):
        job("")


def test_the_regions_of_an_image_in_any_spelling_but_only_once(home):
    write(home / "config.yaml", "images: {mine: {AWS: {US_East_1: ami-1}}}")
    assert settings.own_images("aws")["mine"].source("us-east-1") == "ami-1"
    write(home / "config.yaml", "images: {mine: {aws: {us-east-1: ami-1,\n US-EAST-1: ami-2}}}")
    with pytest.raises(UsageError, match=r"config.yaml:2: US-EAST-1: .*twice"):
        settings.own_images("aws")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("name: a\nDependencies: [numpy]", ":2: conda would skip 'Dependencies'"),
        ("channels: [a]\ndependancies: [numpy]", ":2: conda would skip 'dependancies'"),
        ("dependencies:\n\t- numpy", r":2: .*\n.*\n.*tabs"),
        ("name: a\rdependencies: [numpy]\r", ":1: micromamba cannot read these line ends"),
        (b"name: a\n# caf\xe9", ":2: this is not UTF-8"),
    ],
)
def test_a_conda_file_is_checked_before_any_machine_is_made(content, message):
    put("conda.yml", "name: Names\nplatforms: [a]\ndependencies:\n- pip: [b]\n".encode("utf-16"))
    assert job("conda_env: conda.yml")["conda_env"].endswith("conda.yml")
    put("conda.yml", content)
    with pytest.raises(UsageError, match=f"conda.yml{message}"):
        job("conda_env: conda.yml")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\n010.0.0.1", ":2: not an IPv4 address: Leading zeros"),
        ("a\n10.0.1", ":2: not an IPv4 address"),
        ("a\nb slots=\uff14", ":2: slots: expected a whole number"),
        ("a\nb slots=2 max_slots=x", ":2: slots: expected a whole number"),
        ("a address=10.0.0.1\na address=10.0.0.2", ":2: a is named twice with different addresses"),
        ("a\nb slots=8 max_slots=2", ":2: slots is above max_slots"),
        ("a\nb\u200b", r":2: 'b\\u200b' is not a host"),
        ("a\nb".encode("utf-16-le"), ":1: this is not plain text"),
        ("a\nb".encode("utf-32"), ":1: this is not plain text"),
        ("a\nb".encode("utf-16") + b"\0\xd8a\0", ":2: this is not UTF-8"),
    ],
)
def test_a_hosts_file_that_could_be_misread(content, message):
    with pytest.raises(UsageError, match=f"hosts{message}"):
        hosts.read(put("hosts", content))


@pytest.mark.parametrize("content", ["[" * 100_000, '{"current": ' + "9" * 5000 + "}"], ids=len)
def test_an_alibaba_profile_that_overflows_the_parser(content):
    put(os.environ["ALIBABA_CLOUD_CONFIG_FILE"], content)
    with pytest.raises(UsageError, match="is not a config file"):
        credentials.current_profile()


def test_an_aws_config_that_the_sdk_cannot_read_is_named(monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "dummy")
    path = put(os.environ["AWS_CONFIG_FILE"], "\ufeff[default]\nregion = eu-west-3\n")
    with pytest.raises(GpulaunchError, match=rf"{path.name}\n.*byte-order mark"):
        AwsService().identity("eu-west-3")


def test_a_windows_path_in_an_ignore_file_is_named():
    put(".gpulaunchignore", "*.bin\ndata\\\n")
    with pytest.raises(UsageError, match=r"gpulaunchignore:2: .*not a pattern\n.*with /"):
        sent()
