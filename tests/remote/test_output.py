"""Splitting, masking and storing what comes from a machine."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpulaunch.agent.exec import logs
from gpulaunch.agent.paths import AgentPaths
from gpulaunch.common import file_tree, masking
from gpulaunch.common.file_tree import FILE, LINK, Entry
from gpulaunch.lines import LONGEST_LINE, LineSplitter

pieces = st.lists(st.sampled_from([b"a", b"b", b"\r", b"\n", b"\xe2", b"\x96", b"\x88"]))


def split(chunks):
    splitter = LineSplitter()
    return [line for chunk in chunks for line in splitter.feed(chunk)] + splitter.finish()


@given(pieces)
def test_lines_do_not_depend_on_how_the_bytes_arrive(chunks):
    assert split(chunks) == split([b"".join(chunks)])


def test_what_is_held_of_an_endless_line_is_bounded():
    splitter = LineSplitter()
    assert not any(splitter.feed(b"\r%d%%" % n * 1000) for n in range(1000))
    assert splitter.progress == "999%"
    parts = [line for _ in range(50) for line in splitter.feed(b"x" * 100_000)]
    assert len(parts) == 4 and max(map(len, parts)) < LONGEST_LINE + 100_000


@given(st.lists(st.sampled_from([b"ab", b"a", b"bc", b"abab", b"c", b"-"])))
def test_a_secret_is_masked_however_it_is_written(tmp_path_factory, chunks):
    folder = tmp_path_factory.mktemp("logs")
    (folder / "secrets").write_text(json.dumps({"A": "ababc", "B": "bcab"}))
    seen = b""
    with (folder / "rank-0.log").open("wb", buffering=0) as log:
        for chunk in [*chunks, None]:
            log.write(chunk or b"")
            offsets, secrets = {"rank-0.log": len(seen)}, str(folder / "secrets")
            state = AgentPaths(str(folder))
            seen += logs.read_logs(state, str(folder), offsets, [], None, secrets, 0, not chunk)[1]
    assert b"ababc" not in seen and b"bcab" not in seen
    assert seen == masking.mask(b"".join(chunks), [b"ababc", b"bcab"])


@pytest.mark.parametrize(
    "path", ["../escaped", "link/escaped", "{outside}/escaped", "a/../../escaped"]
)
def test_a_machine_cannot_write_outside_the_target(tmp_path, path):
    link = Entry("link", LINK, target=str(tmp_path))
    file = Entry(path.format(outside=tmp_path), FILE, 1, mode=0o644)
    with pytest.raises(PermissionError):
        file_tree.write_pieces(str(tmp_path / "in"), [(link, 0, 0), (file, 0, 1)], "t", b"x", True)
    assert not (tmp_path / "escaped").exists()
