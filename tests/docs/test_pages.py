"""The manual's links lead somewhere, and the names in it are the product's."""

import re
import runpy
from functools import cache

import pytest

from docs import manual
from docs.manual import PAGES, ROOT
from gpulaunch.cli.main import SUMMARIES
from gpulaunch.spec.settings import TABLE

REFERENCE = ROOT / "docs/reference.md"
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")

every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@cache
def source():
    folders = ("launcher", "training", "scripts")
    paths = (path for name in folders for path in (ROOT / name).rglob("*") if path.is_file())
    return "".join(path.read_text() for path in paths if path.suffix in ("", ".py", ".sh"))


def test_the_reference_is_up_to_date():
    is_fresh = REFERENCE.read_text() == runpy.run_path(ROOT / "scripts/reference.py")["page"]()
    assert is_fresh, "Run: .venv/bin/python scripts/reference.py"


def test_the_shared_options_are_keys_of_a_job_file():
    shared = REFERENCE.read_text().partition("## Shared options")[2]
    keys = {flag.replace("-", "_") for flag in re.findall(r"^\| `--([\w-]+)", shared, re.M)}
    assert keys and keys <= TABLE.keys()


def test_every_setting_is_in_the_manual():
    words = {
        w for page in PAGES for span in manual.spans(page) for w in re.findall(r"[\w-]+", span)
    }
    assert TABLE.keys() <= {word.lstrip("-").replace("-", "_") for word in words}


@every_page
def test_links_lead_somewhere(page):
    for link in manual.links(page):
        if not link.startswith("https://"):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in manual.anchors(target), link


def test_the_readme_lists_every_page():
    listed = {ROOT / link.partition("#")[0] for link in manual.links(PAGES[0])}
    assert not set(PAGES[1:]) - listed


def test_messages_name_pages_that_exist():
    named = {ROOT / path for path in re.findall(r"docs/[\w-]+\.md", source())}
    assert named and named <= set(PAGES)


@every_page
def test_commands_in_sentences_exist(page):
    sections = dict(re.findall(r"^## (\S+)\n(.*?)(?=^## )", REFERENCE.read_text(), re.M | re.S))
    shared = REFERENCE.read_text().partition("## Shared options")[2]
    for span in manual.spans(page):
        if found := re.match(r"gpulaunch ([a-z][\w-]*)(.*?)( -- |$)", span):
            assert found[1] in SUMMARIES, span
            text = sections[found[1]]
            if "](#" in text:  # A link to shared options.
                text += shared
            assert set(FLAG.findall(found[2])) <= {"--help", *FLAG.findall(text)}, span


@every_page
def test_options_and_variables_exist(page):
    text = page.read_text()
    names = set(re.findall(r"GPULAUNCH_[A-Z_]+", text))
    names -= {f"GPULAUNCH_{key.upper()}" for key in TABLE}  # These are put together.
    if page.name != "migrating.md":  # It lists other programs' options.
        names |= {found[0] for span in manual.spans(page) if (found := FLAG.match(span))}
    known = {*re.findall(r"GPULAUNCH_[A-Z_]+", source()), *FLAG.findall(source())}
    known |= set(FLAG.findall(REFERENCE.read_text()))  # The flags of settings are put together.
    assert not names - known - {"--no-compile"}  # argparse makes that one.


def test_the_source_files_that_the_architecture_names_exist():
    folders = ("launcher", "training", "tests", "scripts")
    sources = [path.as_posix() for folder in folders for path in (ROOT / folder).rglob("*.py")]
    named = [span for span in manual.spans(ROOT / "docs/architecture.md") if span.endswith(".py")]
    files = [name.split()[-1] for name in named]
    assert len(files) > 40
    assert not [name for name in files if not any(s.endswith(f"/{name}") for s in sources)]


@pytest.mark.parametrize("path", sorted(ROOT.glob("docs/policies/*")), ids=lambda path: path.name)
def test_policies_are_linked_and_well_formed(path):
    """The simulated clouds' tests also run jobs under them."""
    assert f"policies/{path.name}" in {link for page in PAGES for link in manual.links(page)}
    for statement in manual.policy(path.stem)["Statement"]:
        assert statement["Effect"] == "Allow" and statement["Action"] and statement["Resource"]
