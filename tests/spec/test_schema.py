"""The JSON Schema and the parsers agree, by the word of a real validator."""

import json
import runpy
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft7Validator

from gpulaunch import UsageError
from gpulaunch.spec import settings
from gpulaunch.spec.document import Value
from gpulaunch.spec.settings import TABLE
from support import write

ROOT = Path(__file__).parents[2]
STORED = (ROOT / "launcher/spec/job.schema.json").read_text()
VALIDATOR = Draft7Validator(json.loads(STORED))

# Each is offered to every key.
VALUES = [
    *(True, False, 0, 1, 8, 64, 65, 100, 101, 1024, 1025, 65_537, 1_000_001, 10**10, -1, 2.5),
    *("", "8", "+8", "8.0", "2:4", "2 : 4", "2-4", "ON", "no", "None", "never", "maybe"),
    *("500MB", "2 GiB", "1.5t", "500XB", "90s", "1h 30MIN", ".5d", "2 weeks"),
    *("$50", "1,200.50", "12,50", "¥50", "12.", "H100:8", "rtx 6000 : 2", "H100:0", "8xH100"),
    *("AWS", "hosts", "mpirun", "Simple_Rings", "usr1", "SIGTERM", "SIGKILL", "a b", "a,b", "../x"),
    *("A=1", "A", "1A=1", "10.0.0.0/8", "me@host:22", "https://a.example/b", "file:///a"),
    *("s3://bucket/a", "gs://bucket/a", "remote:/data", "x" * 101, ".", "hosts.txt", "/nfs"),
    *([], ["a"], ["a", 8], ["A=1"], ["10.0.0.0/8"], [""], [["a"]], [None], [{"A": "1"}]),
    *({}, {"A": 1, "B": "no"}, {"A": None}, {"A": ["1"]}, {"A-B": "1"}),
]
# Whether a path exists, an address is whole or a command needs a shell is beyond a schema.
ONLY_THE_PARSER_KNOWS = {
    *(
        "hosts",
        "workdir",
        "data",
        "container",
        "container_mount",
        "container_option",
        "image",
        "jump_host",
        "controller",
        "team_keys",
        "s3_endpoint",
        "oss_endpoint",
        "ssh_range",
        "command",
        "resume_args",
    )
}


def is_parsed(key, plain):
    try:
        TABLE[key].kind.parse(Value.of(plain, key))
    except UsageError:
        return False
    return True


def test_the_stored_schema_is_valid_and_up_to_date():
    Draft7Validator.check_schema(VALIDATOR.schema)
    is_fresh = runpy.run_path(ROOT / "scripts/schema.py")["contents"]() == STORED
    assert is_fresh, "Run: .venv/bin/python scripts/schema.py"
    assert all(about["description"] for about in VALIDATOR.schema["properties"].values())


@pytest.mark.parametrize("key", TABLE)
def test_the_schema_takes_what_the_parser_takes(project, key):
    write("hosts.txt", "a")
    taken = [plain for plain in VALUES if is_parsed(key, plain)]
    valid = [plain for plain in VALUES if VALIDATOR.is_valid({key: plain})]
    assert taken and len(valid) < len(VALUES)
    assert not set(map(repr, taken)) - set(map(repr, valid))
    if key not in ONLY_THE_PARSER_KNOWS:
        assert not set(map(repr, valid)) - set(map(repr, taken))


@pytest.mark.parametrize(
    ("text", "is_good"),
    [
        ((ROOT / "examples/job.yaml").read_text(), True),
        ("", True),
        ("Max-Cost: $50\nMACHINES: '2:4'\nspot: 'No'\ndata:\n", True),
        ("<<: {machines: 2}\nenv: {A: 3.10}\ncommand: [a.py, --lr, 0.1]", True),
        ("machnes: 2", False),
        ("MACHINES: many", False),
        ("max_time: 30", False),
        ("images: {}", False),
        ("- machines: 2", False),
    ],
)
def test_whole_files(project, text, is_good):
    assert VALIDATOR.is_valid(yaml.safe_load(text)) == is_good
    if is_good:
        settings.resolve({}, write("job.yaml", text))
    else:
        with pytest.raises(UsageError):
            settings.resolve({}, write("job.yaml", text))


def test_the_command_prints_it(cli):
    assert cli("schema").stdout == STORED
