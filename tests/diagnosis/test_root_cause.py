"""Causes from recorded output.

The texts are model-written after the formats of PyTorch, NCCL, aws-ofi-nccl, the NVIDIA driver and
Linux, as public bug reports show them. No GPU produced them.
"""

import traceback

import pytest

from gpulaunch.diagnosis import signatures, stacks, xids
from gpulaunch.diagnosis.root_cause import MachineEvidence, RankEvidence, root_cause
from gpulaunch.diagnosis.stacks import Frame, Stack


def raised(error, rank=0):
    lines = ["Traceback (most recent call last):", '  File "train.py", line 9, in <module>']
    lines += ["    loss.backward()", "    ^^^^^^^^^^^^^^^", *error.split("\n")]
    return ("step 41 loss 0.3\n" + "".join(f"[rank{rank}]: {x}\n" for x in lines)).encode()


GLOO_PEER = raised(
    "RuntimeError: [/pytorch/third_party/gloo/gloo/transport/tcp/pair.cc:547] "
    "Connection closed by peer [10.0.0.7]:4711"
)
NCCL_PEER = raised(
    "torch.distributed.DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled error\n"
    "ncclRemoteError: A call failed possibly due to a network error or a remote process exiting."
)
CUDA_OOM = raised(
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 3 has a total "
    "capacity of 79.11 GiB of which 1.02 GiB is free."
)
LAUNCH_FAILURE = raised(
    "torch.AcceleratorError: CUDA error: unspecified launch failure\n"
    "For debugging consider passing CUDA_LAUNCH_BLOCKING=1"
)
WATCHDOG = b"""step 41 loss 0.3
[rank0]:[E626 06:24:44.159932949 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective \
operation timeout: WorkNCCL(SeqNum=42, OpType=ALLREDUCE, NumelIn=1024, NumelOut=1024, \
Timeout(ms)=600000) ran for 600030 milliseconds before timing out.
terminate called after throwing an instance of 'c10::DistBackendError'
frame #0: c10::Error::Error(c10::SourceLocation, std::string) + 0x96 (0x7f00 in libc10.so)
Fatal Python error: Aborted

Thread 0x00007f00 (most recent call first):
  File "train.py", line 9 in <module>
"""
XID = "NVRM: Xid (PCI:0000:3b:00): {}, pid=1234, name=python, Ch 00000008"
OOM_KILL = "Out of memory: Killed process 4242 (python) total-vm:9000kB, anon-rss:8000kB, UID:1000"


def cluster(odd, others=NCCL_PEER, code=1, **how):
    """128 ranks, of which 77 differs. By the clocks it was the last to fail."""
    ranks = [RankEvidence(n // 8, n, others, code, time=n / 1000) for n in range(128)]
    ranks[77] = RankEvidence(9, 77, odd, **{"code": 1, "time": 5000, **how})
    return ranks


def named(cause):
    return cause.kind, cause.machine, cause.rank


@pytest.mark.parametrize(
    ("log", "kind"),
    [
        (CUDA_OOM, "cuda_out_of_memory"),
        (raised("RuntimeError: CUDA error: uncorrectable ECC error encountered"), "gpu_fault"),
        (raised("OSError: [Errno 28] No space left on device"), "disk_full"),
        (
            raised(
                "RuntimeError: unable to write to file </torch_1_2>: No space left on device (28)"
            ),
            "shared_memory",
        ),
        (raised("MemoryError"), "out_of_memory"),
        (raised("ImportError: libcudnn.so.9: cannot open shared object file"), "import_error"),
        (raised("ConnectionResetError: [Errno 104] Connection reset by peer"), "exception"),
        (b"caught: CUDA out of memory, trying less\n" + raised("KeyError: 'label'"), "exception"),
        (
            b'  File "train.py", line 3\n    def\n       ^\nSyntaxError: invalid syntax\n',
            "exception",
        ),
    ],
)
@pytest.mark.parametrize(
    "others", [GLOO_PEER, NCCL_PEER, WATCHDOG], ids=["gloo", "nccl", "timeout"]
)
def test_one_real_failure_is_found_among_127_echoes(log, kind, others):
    cause = root_cause(cluster(log, others), {})
    assert named(cause) == (kind, 9, 77)
    assert "127 other ranks failed because of it." in cause.notes
    assert cause.is_machine_fault == (kind == "gpu_fault")
    assert len(cause.text().splitlines()) < 20


@pytest.mark.parametrize(
    ("how", "kernel", "kind"),
    [
        ({}, [], "killed"),
        ({"out_of_memory": True}, [], "out_of_memory"),
        ({}, [OOM_KILL], "out_of_memory"),
    ],
)
def test_a_kill_is_put_down_to_memory_only_with_evidence(how, kernel, kind):
    ranks = cluster(b"step 41\n")
    ranks[77] = RankEvidence(9, 77, b"step 41\n", -9, **how)
    cause = root_cause(
        ranks, {9: MachineEvidence(kernel=kernel), 3: MachineEvidence(kernel=[OOM_KILL])}
    )
    assert named(cause) == (kind, 9, 77)
    assert "SIGKILL" in cause.message


@pytest.mark.parametrize(
    ("xid", "kind"), [(79, "gpu_fault"), (48, "gpu_fault"), (31, "exception"), (94, "exception")]
)
def test_an_xid_of_the_hardware_blames_the_machine_and_one_of_the_program_does_not(xid, kind):
    cause = root_cause(cluster(LAUNCH_FAILURE), {9: MachineEvidence(kernel=[XID.format(xid)])})
    assert named(cause) == (kind, 9, 77)
    assert XID.format(xid) in cause.evidence


@pytest.mark.parametrize(
    ("log", "kind"), [(raised("KeyError: 'x'"), "exception"), (CUDA_OOM, "cuda_out_of_memory")]
)
def test_an_xid_does_not_excuse_a_plain_error_of_the_script(log, kind):
    cause = root_cause(cluster(log), {2: MachineEvidence(kernel=[XID.format(48)])})
    assert named(cause) == (kind, 9, 77)


def test_an_nccl_time_out_names_the_rank_that_did_not_time_out():
    ranks = cluster(b"", WATCHDOG, code=-6)
    ranks[77] = RankEvidence(9, 77, b"step 41\n", -15, was_stopped=True)
    cause = root_cause(ranks, {})
    assert named(cause) == ("collective_timeout", 9, 77)
    assert "SeqNum=42" in cause.text()


def test_when_every_rank_times_out_the_evidence_is_called_thin():
    cause = root_cause([RankEvidence(n, n, WATCHDOG, -6) for n in range(4)], {})
    assert named(cause) == ("collective_timeout", None, None)
    assert not cause.certain and "thin" in cause.text()


def test_a_rank_that_leaves_early_is_blamed_for_the_others_errors():
    ranks = [RankEvidence(0, 0, GLOO_PEER, 1), RankEvidence(1, 1, b"done\n", 0)]
    assert named(root_cause(ranks, {})) == ("early_exit", 1, 1)


def test_two_failures_too_close_to_order_are_both_shown():
    ranks = [
        RankEvidence(0, 0, raised("KeyError: 1"), 1, time=10.2),
        RankEvidence(1, 1, CUDA_OOM, 1, time=10),
    ]
    cause = root_cause(ranks, {})
    assert cause.rank == 1 and not cause.certain and "KeyError" in cause.text()


def test_the_same_error_everywhere_is_shown_once():
    ranks = [RankEvidence(n // 8, n, raised(f"IndexError: {n}"), 1, time=n) for n in range(128)]
    assert root_cause(ranks, {}).notes == ["127 other ranks failed in the same way: ranks 1-127."]


def test_an_error_that_the_script_survived_is_not_the_cause():
    cause = root_cause([RankEvidence(0, 0, CUDA_OOM + b"step 42 loss 0.3\n" * 5, 7)], {})
    assert cause.kind == "exit" and not cause.certain


@pytest.mark.parametrize(("code", "certain"), [(1, True), (-6, True), (4, False), (-11, False)])
def test_a_traceback_that_may_have_been_caught_is_not_called_certain(code, certain):
    log = raised("ModuleNotFoundError: No module named 'apex'") + b"going on without it\n"
    assert root_cause([RankEvidence(0, 0, log, code)], {}).certain == certain


def test_a_progress_bar_after_the_traceback_does_not_hide_it():
    log = raised("KeyError: 'x'") + b"Epoch 3:  12%|#   | 12/100 [00:04<00:30, 2.9it/s]\n"
    cause = root_cause([RankEvidence(0, 0, log, 1)], {})
    assert (cause.kind, cause.said, cause.certain) == ("exception", "KeyError: 'x'", True)


def test_ranks_that_were_only_stopped_have_no_cause():
    assert root_cause([RankEvidence(0, 0, b"step 1\n", -15, was_stopped=True)], {}) is None


def test_the_reason_for_a_fall_back_to_tcp_is_quoted():
    log = b"""h1:7:9 [1] init:259 NCCL WARN NET/OFI aws-ofi-nccl initialization failed
h1:7:9 [1] NCCL INFO NET/Socket : Using [0]ens5:10.0.0.7<0>
h1:7:9 [1] NCCL INFO Using network Socket
"""
    assert signatures.efa_trouble(log) == [
        "NCCL WARN NET/OFI aws-ofi-nccl initialization failed",
        "NCCL INFO Using network Socket",
    ]


def at(rank, line, source, collectives=None):
    frame = Frame(f"/home/u{rank}/job/workdir/train.py", line, "<module>", source)
    return Stack(rank // 8, rank, (frame,), collectives=collectives)


def test_of_128_stacks_the_odd_one_is_named_on_one_screen():
    found = [at(n, 5, "next(loader)") if n == 77 else at(n, 9, "loss.item()") for n in range(128)]
    cause = stacks.hang(found, "stuck")
    assert named(cause) == ("hang", 9, 77) and cause.certain
    assert "ranks 0-76, 78-127 on machines 0-15:" in cause.evidence


def test_among_equal_stacks_a_rank_that_is_behind_is_suspected():
    found = [at(n, 9, "loss.item()", 41 if n == 2 else 42) for n in range(4)]
    cause = stacks.hang(found, "stuck")
    assert cause.rank == 2 and not cause.certain
    assert stacks.hang(found[:2], "stuck").rank is None


def test_collectives_are_progress_and_one_spinning_rank_is_not():
    before = [at(0, 9, "", 7), at(1, 5, "", 6)]
    assert stacks.have_moved(before, [at(0, 9, "", 8), at(1, 5, "", 7)])
    assert not stacks.have_moved(before, [at(0, 9, "", 7), at(1, 6, "", 6)])


def group_log(*errors):
    def thrown(error):
        try:
            raise error
        except Exception as caught:
            return caught

    inner = thrown(ExceptionGroup("inner", [*map(thrown, errors[1:])]))
    lines = "".join(traceback.format_exception(thrown(ExceptionGroup("tasks", [errors[0], inner]))))
    return "".join(f"[rank0]: {line}\n" for line in lines.splitlines()).encode()


@pytest.mark.parametrize(
    ("errors", "kind", "said"),
    [
        ([KeyError("x"), ValueError("y")], "exception", "KeyError: 'x'"),
        ([RuntimeError("ncclRemoteError"), ValueError("y")], "exception", "ValueError: y"),
        (
            [KeyError("x"), OSError(28, "No space left on device")],
            "disk_full",
            "OSError: [Errno 28",
        ),
    ],
)
def test_an_exception_group_is_read_as_the_member_that_says_most(errors, kind, said):
    cause = root_cause(cluster(group_log(*errors)), {})
    assert named(cause) == (kind, 9, 77) and cause.certain
    assert cause.evidence[-1].startswith(said)
    assert "  ExceptionGroup: tasks (2 sub-exceptions)" in cause.evidence


@pytest.mark.parametrize("code", [144, 149, 150])
def test_an_nvlink_5_xid_counts_only_if_it_is_fatal(code):
    line = f"NVRM: Xid (PCI:0000:01:00): {code}, NETIR_LINK_EVT {{}} XC0 i0 Link 00 (0x025001c6)"
    assert xids.of_hardware([line.format("Fatal")])
    assert not xids.of_hardware([line.format("Nonfatal")])


@pytest.mark.parametrize(
    ("chosen", "listed", "is_blamed"),
    [
        (None, "01", True),
        ("1", "01", True),
        ("GPU-1", "01", True),
        ("0", "01", False),
        ("", "", False),
        ("0", "0", False),  # Another's GPU has dropped out.
        ("0,1", "0", True),  # One of ours has.
        ("0", "", True),  # nvidia-smi fails.
    ],
)
def test_an_xid_of_a_gpu_that_the_run_does_not_use_is_passed_over(chosen, listed, is_blamed):
    rows = {"0": "0, GPU-0, 00000000:1A:00.0\n", "1": "1, GPU-1, 00000000:3B:00.0\n"}
    kept = xids.of_own_gpus([XID.format(79), OOM_KILL], "".join(map(rows.get, listed)), chosen)
    assert kept == [XID.format(79)] * is_blamed + [OOM_KILL]
