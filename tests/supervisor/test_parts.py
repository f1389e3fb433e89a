"""The rules and services that recovery is built on, each by itself."""

import os
import signal
import time
from types import SimpleNamespace

import pytest

from gpulaunch.agent import tls
from gpulaunch.agent.checkpoints.coordinator import holders_of
from gpulaunch.agent.peers import PeerClient
from gpulaunch.cluster import machines
from gpulaunch.cluster.commands import ExitStatus
from gpulaunch.common import metadata
from gpulaunch.common.checkpoints.generations import BlobStore, ManifestEntry
from gpulaunch.common.checkpoints.quiescence import FolderStatus, SaveDetector, has_shrunk, is_draft
from gpulaunch.common.file_tree import FILE, Entry
from gpulaunch.errors import JobError
from gpulaunch.remote.certificate import new_pem
from gpulaunch.runs.journal import WORKER, Source
from gpulaunch.supervisor.attempt import mpi
from gpulaunch.supervisor.attempt.hangs import ProgressDetector
from gpulaunch.supervisor.attempt.workers import training_end
from gpulaunch.supervisor.checkpoints.replicas import ReplicaIndex
from gpulaunch.supervisor.logs import WorkerExit
from support import write
from testbed.cloud.http import Server
from testbed.cloud.metadata import Metadata


def folders(*changed, quiet=5, edits=1, **fields):
    """One for each machine, from the names of its changed files, or from their ages by name."""
    ages = [c if isinstance(c, dict) else dict.fromkeys(c.split(), quiet) for c in changed]
    return [FolderStatus(each, len(each), quiet, edits, **fields) for each in ages]


class TestQuiescence:
    def test_files_must_be_closed_and_quiet_on_all_machines(self):
        assert SaveDetector().why_incomplete(folders("a", "b")) is None
        assert "keep changing" in SaveDetector().why_incomplete(
            [*folders("a"), *folders("b", quiet=0.5)]
        )
        assert "b is open" in SaveDetector().why_incomplete(
            [*folders("a"), *folders("b", busy="b")]
        )
        assert "was killed" in SaveDetector().why_incomplete(
            folders("a", is_cut_short=True, has_ended=True)
        )
        assert SaveDetector().why_incomplete(folders("a", "b", quiet=0, has_ended=True)) is None

    def test_a_save_that_is_smaller_than_the_last_or_has_a_draft_is_given_longer(self):
        assert SaveDetector([1, 1]).why_incomplete(folders("a", ""))
        assert SaveDetector().why_incomplete(folders("a model.pt.tmp"))
        assert SaveDetector([1, 1]).why_incomplete(folders("a", "", quiet=16)) is None

    def test_a_save_that_a_failure_left_smaller_than_the_last_is_never_taken(self):
        failed = {"quiet": 1000, "has_ended": True, "has_failed": True}
        assert SaveDetector([1, 1]).why_incomplete(folders("a", "", **failed))
        assert SaveDetector([1, 1]).why_incomplete(folders("a", "b", **failed)) is None

    def test_a_file_is_measured_against_the_one_it_follows(self):
        blank = Entry(*[0] * len(Entry._fields))
        before = {"step-9.pt": blank._replace(path="step-9.pt", size=1000)}
        saves = [("step-9.pt", 4), ("step-10.pt", 4), ("step-10.pt", 995), ("args.json", 4)]
        verdicts = [has_shrunk([blank._replace(path=p, size=n)], before) for p, n in saves]
        assert verdicts == [True, True, False, False]

    def test_a_lone_file_that_shrinks_is_believed_the_second_time(self):
        detector = SaveDetector()
        for n in range(3):
            detector.why_incomplete(folders("a", quiet=0, edits=n))
        assert detector.why_incomplete(folders("a", quiet=5, edits=3, has_shrunk=True))
        assert detector.why_incomplete(folders("a", quiet=0, edits=4, has_shrunk=True)) is None

    def test_a_numbered_part_or_a_temperature_is_no_draft(self):
        assert not any(map(is_draft, ["model-part-0.pt", "best_temp_0.7.pt"]))
        assert all(map(is_draft, ["a.pt.tmp.12", "tmp-checkpoint-5/a", "a.part", "a_temp.pt"]))

    def test_saves_that_stay_smaller_are_believed_the_second_time(self):
        detector = SaveDetector([3])
        assert detector.why_incomplete(folders("a b", edits=1)) and detector.why_incomplete(
            folders("a b", edits=1)
        )
        assert detector.why_incomplete(folders("a b", edits=2)) is None

    def test_one_file_that_is_saved_all_the_time_is_taken_when_closed(self):
        detector = SaveDetector()
        verdicts = [detector.why_incomplete(folders("a", "", quiet=0, edits=n)) for n in range(3)]
        assert verdicts[0] and verdicts[1] and verdicts[2] is None

    @pytest.mark.parametrize(
        ("first", "second", "is_whole"),
        [
            ({"s/__0_0.distcp": 99}, {"s/__1_0.distcp": 99}, False),
            ({"s/__0_0.distcp": 99, "s/.metadata": 98}, {"s/__1_0.distcp": 99}, True),
            ({"s/__0_0.distcp": 99, "s/.metadata": 98}, {"s/__1_0.distcp": 50}, False),
            ({"s/__0_0.distcp": 99, "r/.metadata": 98}, {"s/__1_0.distcp": 99}, False),
        ],
    )
    def test_shards_wait_for_metadata_that_is_as_new(self, first, second, is_whole):
        assert (SaveDetector().why_incomplete(folders(first, second, quiet=50)) is None) == is_whole


@pytest.mark.parametrize(("was_asked", "ended"), [(True, 5.0), (False, None)])
def test_training_ends_with_the_last_known_exit_if_that_was_asked_for(was_asked, ended):
    first, second = (WorkerExit(None, 0, False, when, was_asked) for when in (5.0, 3.0))
    assert training_end([first], workers=2) == ended
    assert training_end([first, second], workers=3) == ended
    assert training_end([first, second], workers=2) == 5.0
    assert training_end([], workers=2) is None


def test_copies_go_to_two_others_and_avoid_those_with_a_notice():
    assert [holders_of(3, 5, set()), holders_of(3, 5, {3, 4})] == [[4, 0], [0, 1]]
    assert [holders_of(0, 2, {0, 1}), holders_of(0, 1, set())] == [[1], []]


@pytest.mark.parametrize(
    ("first", "second", "is_news"),
    [
        ("step 1 loss 0.5\n", "step 2 loss 0.4\n", True),
        (" 10%|#  | 1/10 [00:01<00:09]\r", " 20%|## | 2/10 [00:02<00:08]\r", True),
        ("step 1 error 0.5\n", "step 2 error 0.4\n", True),
        ("2026-01-02 03:04:05,678 still here\n", "2026-01-02 03:04:06,001 still here\n", False),
        (
            "[W102 03:04:05.1 socket.cpp:7] try 9\n",
            "[W102 03:04:09.5 socket.cpp:7] try 10\n",
            False,
        ),
        ("a\nb\n", "a\nb\n", False),
        ("WARNING:root:step 1 took 3 s\n", "WARNING:root:step 2 took 3 s\n", True),
        ("epoch 1 MeanSquaredError 0.5\n", "epoch 2 MeanSquaredError 0.4\n", True),
        ("step 7: retry 1\n", "step 7: retry 2\n", False),
        ("ready\n.", ".", True),
        ("ready\nwaiting for the server.", ".", False),
        ("still here\n", "still here", False),
    ],
)
def test_what_output_counts_as_progress(first, second, is_news):
    detector = ProgressDetector()
    assert detector.is_news(first.encode())
    assert detector.is_news(second.encode()) == is_news


def test_the_clouds_own_metadata_address_is_the_last_choice_and_can_be_forbidden():
    off, theirs = {"AWS_EC2_METADATA_DISABLED": "True"}, {"AWS_EC2_METADATA_SERVICE_ENDPOINT": "b"}
    assert metadata.endpoint("aws", {**off, **theirs, "GPULAUNCH_METADATA_ENDPOINT": "a"}) == "a"
    assert metadata.endpoint("aws", {**off, **theirs}) == "b"
    assert metadata.endpoint("aws", {}) == metadata.SERVICES["aws"].address
    assert metadata.endpoint("aws", off) is metadata.endpoint("aliyun", {**off, **theirs}) is None
    assert metadata.endpoint("", {"GPULAUNCH_METADATA_ENDPOINT": "a"}) is None


@pytest.mark.parametrize(("cloud", "period"), [("aws", 120), ("aliyun", 300)])
def test_a_notice_is_seen_through_expired_tokens_a_proxy_and_a_wrong_clock(
    cloud, period, monkeypatch
):
    service = Metadata(cloud)
    server = Server(service._answer)
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    try:
        asker = metadata.Metadata(cloud, f"127.0.0.1:{server.port}")
        service.at_risk_since = time.time()
        assert asker.seconds_left() is None
        service.expire_tokens()
        service.ends_at = time.time() + 100
        assert 50 < asker.seconds_left() <= 100
        service.ends_at += 86_400
        assert asker.seconds_left() == period
    finally:
        server.close()


def test_a_manifest_cannot_place_a_file_outside_its_folder(tmp_path):
    store = BlobStore(str(tmp_path / "store"))
    with store.writing("ab", Entry("x", FILE, 0, 0, 0o644)):
        pass
    for path, blob in (("../x", "ab"), ("x", "../lock")):
        with pytest.raises(OSError):
            store.materialize(
                ManifestEntry(0, Entry(path, FILE), blob, False), str(tmp_path / "to"), True
            )
    assert not list(tmp_path.rglob("x"))


def test_a_run_daemon_refuses_strangers_and_old_attempts_and_is_started_again_if_killed(
    drill, tmp_path
):
    drill.start("--machines", 2).training()
    drill.save()
    drill.preempt(1, "--no-notice")
    drill.training(1)
    conn, record = drill.conn(0), drill.record
    root = f"{conn.facts.state}/runs/1"
    address = ("127.0.0.1", int(conn.agent.read(f"{root}/port")))
    ours = tls.Peer(tls.contexts(str(record.files.key))[1], address)
    with pytest.raises(tls.Refused, match="attempt 0 is not running"):
        PeerClient.over(ours).ask_to_stop(0)
    stranger = tls.Peer(tls.contexts(str(write(tmp_path / "key", new_pem())))[1], address)
    with pytest.raises(OSError, match=r"(?i)certificate"):
        PeerClient.over(stranger).ask_to_stop(1)
    ours.close()

    # What a machine that was given up went on to save does not count.
    replicas, conns = ReplicaIndex(record), machines.find("job")
    restored = replicas.newest(conns)
    replicas.local.add_manifest({**restored.manifest, "name": "000000-000000999"})
    assert replicas.newest(conns).name == restored.name

    os.kill(
        int(conn.agent.read(f"{conn.facts.state}/keepers/{record.token}-warden")), signal.SIGKILL
    )
    drill.save()
    assert drill.finish()["attempts"] == 2


def test_a_rank_that_mpirun_has_killed_has_not_finished_though_its_end_is_known():
    exits = [WorkerExit(Source(WORKER, 0, n), code, True, 0) for n, code in enumerate((137, 0))]
    follower = SimpleNamespace(exits=exits, exit_status=ExitStatus(0), last_output=bytes)
    with pytest.raises(JobError, match="mpirun ended before rank 0 had finished"):
        mpi.check_ranks_ended([follower], workers=2)
