"""How long a machine with a notice lets the workers train on."""

import os
import time
from types import SimpleNamespace

import pytest

from gpulaunch.agent.peers import PeerClient
from gpulaunch.agent.run.notice import Countdown, Margin
from gpulaunch.common.checkpoints.generations import ManifestEntry
from gpulaunch.common.file_tree import FILE, Entry
from gpulaunch.common.run_folder import RunFolder
from gpulaunch.common.state_files import load_json
from gpulaunch.common.threads import in_background
from support import eventually


def margin_of(stated=0, longest=0):
    times = {"stated": stated, "longest": longest}
    return Margin({"save_times": times, "is_committed": False, "peers": [None, None]})


@pytest.mark.parametrize(
    ("stated", "earlier", "saves", "expected"),
    [
        (0, 0, [], 120),
        (10, 0, [], 40),
        (0, 15, [], 50),
        (30, 0, [{"commit": "a", "seconds": 5}], 30),
        (0, 0, [{"commit": "a", "seconds": 9}, {"commit": "b", "seconds": 1}], 38),
        (0, 0, [{"commit": None, "seconds": 1, "write_seconds": 7}], 36),
        (30, 0, [{"commit": None, "seconds": 1}], 80),
    ],
)
def test_the_margin_is_two_saves_and_a_sixth_of_the_notice(stated, earlier, saves, expected):
    margin = margin_of(stated, earlier)
    for save in saves:
        margin.note_save(save)
    assert margin.of_notice(0, 120, None) == expected


def test_the_checkpoint_gets_time_to_leave_once_no_machine_stays():
    margin = margin_of(10)
    newest = {"files": [ManifestEntry(0, Entry("state", FILE, 5 * 10**8, 1, 0o644), "1", False)]}
    assert [margin.of_notice(machine, 120, newest) for machine in (1, 0, 1)] == [40, 90, 90]


def test_the_stop_time_only_comes_closer_and_is_now_once_machine_0_is_out_of_reach(tmp_path):
    run, until, answers = RunFolder(str(tmp_path)), time.time() + 9000, [100, 300, 200, 200]

    def ask(*_, **__):
        return answers.pop(0) if len(answers) > 1 else answers[0] or os.stat(tmp_path / "none")

    watcher = SimpleNamespace(run=run, machine=1, exits=list)
    countdown = Countdown({"until": until, "seconds": 9000}, watcher)
    asking = in_background(countdown.keep_up, PeerClient(ask))
    eventually(lambda: len(answers) == 1)
    assert not countdown.is_over() and load_json(run.stop_time) == {"stop_at": until - 300}
    answers[0] = None
    eventually(countdown.is_over)
    assert load_json(run.stop_time)["stop_at"] <= time.time()
    asking.result()
