"""Job files and config: the text as written, or an error with file, line and cause."""

from pathlib import Path

import pytest

from gpulaunch import UsageError
from gpulaunch.spec import settings, units
from support import write

CLEAN = "name: bert\nmachines: 4\nskip_setup: true\nsetup: |\n  a\n  b\ncommand: train.py 'é x'\n"


def read(text, **flags):
    Path("job.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return settings.resolve(settings.arguments(**flags), Path("job.yaml"))


pytestmark = pytest.mark.usefixtures("project")


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("skip_setup: true", "Skip-Setup: ON").replace("4", '"4"'),
        f"---\n# remark\n{CLEAN}data:\n",
    ],
)
def test_ways_of_saving_give_the_same_settings(saved):
    assert read(saved) == read(CLEAN)
    assert read(saved)["command"] == ["train.py", "é x"]


def test_values_are_the_text_as_written():
    found = read(
        "machines: 2:4\nname: 3.10\nenv: {A: 1:30:00, B: no, C: 010}\ncommand: [t.py, 1e3]"
    )
    assert (found["machines"], found["name"], found["command"]) == (4, "3.10", ["t.py", "1e3"])
    assert found["env"] == {"A": "1:30:00", "B": "no", "C": "010"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name: a\nnum_nodes: 2", r"job.yaml:2: num_nodes: unknown key\n.*'machines'"),
        ("machnes: 2", r"job.yaml:1: machnes: unknown key\n.*'machines'"),
        ("name: a\n  machines: 2", r"job.yaml:2: .*\n.*machines: 2\n.*indentation"),
        ("env:\n  A: 1\n  machines: 2", r"job.yaml:3: machines: this key is indented"),
        ("name:\n  machines: 2", r"job.yaml:1: name: .*'machines' under it"),
        ("machines: 2\nname: a\nmachines: 3", r"job.yaml:3: machines: .*twice; see job.yaml:1"),
        ("skip_setup: 1\nskip-setup: 0", r"job.yaml:2: skip-setup: .*twice"),
        ("env:\n\tA: 1", r"job.yaml:2: .*\n.*\n.*tabs"),
        ("```yaml\nname: a\n```", r"job.yaml:1: .*\n.*\n.*Delete the ``` lines"),
        ("name:\xa0a\nmachines: 2", r"job.yaml:1: .*no-break space"),
        ("machines: 2.5", r"job.yaml:1: machines: expected a whole number"),
        ("sync_limit: 500", r"job.yaml:1: sync_limit: expected a size with its unit"),
        ("collect:\n  - a\n  - [b]", r"job.yaml:3: collect: expected one value"),
        ("command: a.py && b.py", r"job.yaml:1: command: no shell reads"),
        ("command: |\n  cd x\n  a.py", r"job.yaml:1: command: no shell reads"),
        ('command: a.py "$HOME"', r"job.yaml:1: command: no shell reads"),
        ("command: a.py 'open", r"job.yaml:1: command: No closing quotation"),
        ('command: a.py "open\\"', r"job.yaml:1: command: No closing quotation"),
        ("command: a.py \\", r"job.yaml:1: command: no shell reads"),
        ("setup: !make all", r"job.yaml:1: setup: YAML takes !make for a tag"),
        ("- a\n- b", r"job.yaml:1: expected lines of the form"),
        ("conda_env: absent.yml", r"job.yaml:1: conda_env: there is no file"),
        ("cloud: local\nhosts: x", r"job.yaml:2: hosts: .*does not go with job.yaml:1"),
        ("env: &a [*a]", r"levels"),
        ("[" * 5000, r"nested"),
        (b"name: a\nsetup: caf\xe9", r"job.yaml:2: this is not UTF-8"),
        ("name: a".encode("utf-16-le"), r"job.yaml:1: this is not plain text"),
    ],
)
def test_a_bad_file_gets_one_error_with_its_line(text, message):
    with pytest.raises(UsageError, match=message):
        read(text)


def test_a_command_may_span_lines_and_quote_what_a_shell_would_read():
    found = read("command: |\n  a.py \\\n    x\n    --tag 'a|b $c' \"d;e\"")
    assert found["command"] == ["a.py", "x", "--tag", "a|b $c", "d;e"]


def test_flags_beat_the_variable_the_file_and_the_config(home, monkeypatch):
    write(home / "config.yaml", "launcher: none\nmachines: 2\nenv: {A: config, B: config}\nvenv: v")
    found = read("machines: 3\nenv: {B: file, C: file}\nconda_env: c", env=["C=flag=x"])
    assert (found["launcher"], found["machines"], "venv" in found) == ("none", 3, False)
    assert found["env"] == {"A": "config", "B": "file", "C": "flag=x"}
    monkeypatch.setenv("GPULAUNCH_CLOUD", "local")
    assert read("cloud: hosts")["cloud"] == "local"
    assert read("", hosts=write("hosts", "a\nb"))["cloud"] == "hosts"


def test_a_range_of_machines_takes_what_the_hosts_file_has():
    write("hosts", "a\nb\nc")
    assert read("hosts: hosts\nmachines: 2:8")["machines"] == 3
    assert "hosts" not in read("hosts: hosts", cloud="local")
    with pytest.raises(UsageError, match="4 machines are wanted"):
        read("hosts: hosts\nmachines: 4")


def test_paths_start_at_the_files_folder(project):
    write("jobs/code/train.py")
    found = settings.resolve({}, write("jobs/job.yaml", "workdir: code"))
    assert found["workdir"] == str(project / "jobs/code")


@pytest.mark.parametrize(
    ("text", "size"), [("500MB", 5 * 10**8), ("1.5 g", 15 * 10**8), ("2GiB", 2 << 30), ("0", 0)]
)
def test_sizes(text, size):
    assert units.size(text) == size
