"""Every stored format has a sample, and the samples hold nothing of the computer that made them."""

import json
import re
from pathlib import Path

from records.formats import FORMATS
from records.samples import ROOT

from gpulaunch import records

REPOSITORY = Path(__file__).parents[2]
FILES = [path for path in ROOT.rglob("*") if path.is_file()]
NO_RECORDS = {
    "config.json",  # Alibaba's CLI writes it.
    "call.json",  # It goes to a machine together with the only program that reads it.
    "guard.json",  # So does this.
    "job.schema.json",
}


def test_each_format_has_its_samples():
    formats = [(what, names) for place in FORMATS.values() for what, names in place.items()]
    assert formats
    for what, patterns in formats:
        assert patterns and all(any(ROOT.glob(f"**/{pattern}")) for pattern in patterns), what


def test_each_json_file_that_the_code_names_has_a_sample():
    paths = (
        path for name in ("launcher", "training") for path in (REPOSITORY / name).rglob("*.py")
    )
    found = (re.findall(r'["/]([\w.-]+\.json)"', path.read_text()) for path in paths)
    named = {name for names in found for name in names}
    assert "run.json" in named and not named - NO_RECORDS - {path.name for path in FILES}


def test_the_present_version_has_samples():
    versions = {json.loads(path.read_text())["version"] for path in ROOT.glob("**/run.json")}
    assert versions == set(range(1, records.FORMAT + 1))


def test_no_sample_has_a_private_key_or_a_path_of_its_maker():
    # /tmp/gpulaunch-python is the same in every container.
    marks = re.compile(rb'PRIVATE KEY|/tmp/(?!gpulaunch-python")|pytest-of|\.venv|site-packages')
    assert not [path for path in FILES if marks.search(path.read_bytes())]
