"""What a machine, a store or a user names stays in its folder, and never becomes code."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from gpulaunch import MachineError, UsageError
from gpulaunch.agent.checkpoints import bucket as checkpoint_bucket
from gpulaunch.agent.storage import staging
from gpulaunch.calls import outcomes
from gpulaunch.clouds import registry
from gpulaunch.clouds.account import Search
from gpulaunch.clouds.rented import tags
from gpulaunch.clouds.rented.service import Instance
from gpulaunch.cluster import keys
from gpulaunch.common import file_tree
from gpulaunch.common.checkpoints.generations import ManifestEntry
from gpulaunch.common.errors import OperationError
from gpulaunch.common.file_tree import FILE, FOLDER, LINK, Entry
from gpulaunch.errors import CommandError
from gpulaunch.plan import shell
from gpulaunch.remote.openssh import OpenSsh, PinnedSsh
from gpulaunch.remote.selection import select
from support import tree, write

ESCAPES = ["../x", "a/../../x", "../made/../in/x", "/x", "..", "./x", "a//x", "a\0b"]


@pytest.mark.parametrize("path", ESCAPES)
def test_a_list_from_a_machine_holds_only_plain_paths(path):
    fields = list(Entry(path, FILE))
    for read in (lambda: Entry.of(fields), lambda: ManifestEntry.of([0, fields, "ab", False])):
        with pytest.raises(PermissionError, match="leads outside"):
            read()


@pytest.mark.parametrize(
    "entries",
    [
        [Entry("../made/../in/x", FILE)],
        [Entry("", LINK, target="other"), Entry("x", FILE)],
        [Entry("a", LINK, target="../other"), Entry("a/x", FILE)],
        [Entry("a", LINK, target="../other"), Entry("a/x/y", FOLDER)],
        [Entry("outputs/up", LINK, target=".."), Entry("outputs/up/x", LINK, target="/")],
    ],
)
def test_nothing_is_made_outside_the_target_or_through_a_link(tmp_path, entries):
    (tmp_path / "other").mkdir()
    with pytest.raises(PermissionError):
        file_tree.write_pieces(str(tmp_path / "in"), [(e, 0, 0) for e in entries], "t", b"", True)
    assert not {"x", "made"} & {path.name for path in tmp_path.rglob("*")}
    assert not (tmp_path / "in").is_symlink()


@pytest.mark.parametrize(
    ("path", "key"), [("../x", "0-0/x"), ("x", "../other-run/x"), ("x", "/x"), ("x", "a\nb")]
)
def test_a_stored_manifest_that_leads_elsewhere_is_damaged(path, key):
    manifest = {"version": 1, "files": [ManifestEntry(0, Entry(path, FILE), "ab", False)]}
    text = json.dumps({**manifest, "keys": {"ab": key}})
    bucket = SimpleNamespace(url="s3://b", listing=dict, read=lambda name: text)
    with pytest.raises(OperationError, match=r"0-0\.json is damaged"):
        checkpoint_bucket.CheckpointBucket(bucket).manifest("0-0")


def test_data_with_a_key_that_leads_outside_is_not_handed_to_rclone():
    bucket = SimpleNamespace(url="s3://b/set", listing=lambda: {"a": None, "a/../../x": None})
    with pytest.raises(OperationError, match=r"'a/\.\./\.\./x' leads outside"):
        staging._from_bucket(None, None, bucket, "")


def test_a_link_among_the_results_is_not_taken_for_a_calls_outcome(tmp_path):
    ours = write(tmp_path / "ours", '{"attempt": 0, "rank": 0, "size": 1}\nN.')
    (tmp_path / "outputs").mkdir()
    (tmp_path / "outputs/attempt-0-rank-0.outcome").symlink_to(ours)
    with pytest.raises(CommandError, match="rank 0 exited before"):
        outcomes.results(tmp_path / "outputs")


def test_a_tracked_folder_that_became_a_link_is_sent_as_the_link(git, tmp_path):
    write("data/private")
    git("init")
    git("add", ".")
    os.rename("data", tmp_path / "elsewhere")
    Path("data").symlink_to(tmp_path / "elsewhere")
    assert [(e.path, e.kind) for e in select(Path(), 10**9).entries] == [("data", LINK)]


def test_links_and_files_that_a_script_leaves_are_never_read_through(cli, tmp_path):
    private = write(tmp_path / "private.json", '{"key": "of this computer"}')
    os.mkfifo(tmp_path / "pipe")
    script = f"""
        ln -s {private} result.json; ln -s {tmp_path}/pipe events.out.tfevents.1
        rm -rf "$GPULAUNCH_OUTPUT_DIR"; printf weights >"$GPULAUNCH_OUTPUT_DIR"
    """
    run = cli.json("run", "--launcher", "none", "--", "sh", "-c", script)
    assert run["result"] is None and run["released"]
    assert os.readlink(f"{run['output']}/outputs/result.json") == str(private)
    assert tree(run["output"])["outputs/outputs"] == "weights"


@pytest.mark.parametrize("word", ["\0(touch x)\0", "a\0b", "\0\0", '\0a"; touch x; "\0'])
def test_a_nul_cannot_pass_text_off_as_a_variable(word):
    with pytest.raises(UsageError, match="NUL"):
        shell.quote(word)


@pytest.mark.parametrize("key", ["ssh-ed25519 AAAA\nssh-rsa BBBB", 'command="x" ssh-rsa AAAA', ""])
def test_a_machines_key_cannot_add_lines_or_options_to_anothers_files(key):
    conn = SimpleNamespace(
        agent=SimpleNamespace(make_key=lambda path: key, host_keys=lambda address, port: [key]),
        index=1,
        facts=SimpleNamespace(address=""),
        machine=SimpleNamespace(label="machine 1", ssh_port=22),
    )
    for ask in (lambda: keys.new_key(conn, "key"), lambda: keys.known_host(conn)):
        with pytest.raises(MachineError, match="for an SSH key"):
            ask()


def test_paths_reach_ssh_as_they_are_or_are_refused(home):
    path = '/a b/it\'s "x" %h $y\\z'
    argv = PinnedSsh("127.0.0.1", known_hosts=path, key_file="/k", alias="i").argv("-G")
    assert f"userknownhostsfile {path}\n" in subprocess.check_output(argv, text=True)
    for path in ("/a\nProxyCommand touch x", "/${HOME}"):
        with pytest.raises(UsageError, match="ssh cannot be given"):
            PinnedSsh("127.0.0.1", key_file=path).options()
    theirs = OpenSsh("h", known_hosts="/My Drive/known /b").options()["UserKnownHostsFile"]
    assert theirs.endswith(' "/My Drive/known" /b')


@pytest.mark.parametrize(
    ("labels", "index"),
    [({tags.INDEXES: "5-99999999999999999999"}, 7), ({tags.INDEX: "-1"}, 2), ({}, 2)],
)
def test_edited_tags_still_give_an_index(labels, index):
    assert tags.index_of(Instance("i", "r", "z", "t", "running", labels, 2, 0)) == index


@pytest.mark.parametrize(("name", "is_taken"), [("exp_", True), ("../x", False), ("$(x)", False)])
def test_only_a_proper_name_in_the_tags_becomes_a_folder(home, name, is_taken):
    machine = Instance("i", "r", "z", "t", "running", tags.of_job("me", name, "ab12"), 0, 0)
    found = Search("account", "me", {"r": [machine]}, {}, controllers={}, gateways=[])
    warnings = registry.account("aws").adopt(found)
    assert bool(warnings) != is_taken
    assert [path.parent.name for path in home.parent.rglob("job.json")] == [name] * is_taken
    shutil.rmtree(home / "aws", ignore_errors=True)  # There is no cloud to release it on.
