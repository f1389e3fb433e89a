"""Run by test_interface.py on three workers, as a Horovod script. Each check is for all of them.

Its argument is the device on which tensors are made.
"""

import copy
import importlib
import os
import re
import sys
import warnings
from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import horovod.torch as hvd
import pytest
import torch
import torch.distributed as dist
from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt
from horovod.torch.elastic import ElasticSampler
from torch import nn, tensor
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

warnings.simplefilter("error")
warnings.filterwarnings("ignore", "Sparse invariant checks")  # torch 2.11 says so even when told.
with pytest.raises(ValueError, match=r"hvd\.init"):
    hvd.rank()
hvd.init()
RANK, DEVICE = hvd.rank(), sys.argv[1]
torch.set_default_device(DEVICE)


def same_everywhere(values):
    for value in values:
        copies = hvd.allgather(value.detach()[None])
        assert torch.equal(copies[0], copies[1]) and torch.equal(copies[0], copies[2])


def network(width=8):
    torch.manual_seed(0)
    model = nn.Sequential(
        nn.Linear(4, width), nn.Tanh(), nn.Linear(width, width), nn.Linear(width, 2)
    )
    torch.manual_seed(1 + RANK)
    return model


def sgd(model, **options):
    plain = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    return hvd.DistributedOptimizer(plain, model.named_parameters(), **options)


def gradients(model):
    return [weight.grad for weight in model.parameters()]


@contextmanager
def refused(message):
    with pytest.raises(HorovodInternalError, match=re.escape(message)):
        yield


def check_places():
    hvd.shutdown()
    assert not hvd.is_initialized()
    hvd.init()
    places = (hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size())
    assert places == (3, 0, 1, RANK, 3) and hvd.is_homogeneous() and not hvd.mpi_enabled()
    assert [os.environ[f"HOROVOD_CROSS_{name}"] for name in ("RANK", "SIZE")] == [str(RANK), "3"]


def check_joining_just_as_the_steady_state_begins():
    """It comes before any other steady step, since NCCL connects on first use."""
    weights = nn.ParameterList([torch.zeros(1 << 22), torch.zeros(1 << 18), torch.zeros(1)])
    optimizer = sgd(weights)
    for step in range(4 if RANK else 2):
        optimizer.zero_grad()
        sum(3 * weight.sum() for weight in weights).backward()
        optimizer.step()
        assert all((weight.grad == (3 if step < 2 else 2)).all() for weight in weights)
    assert hvd.join() != 0


def check_allreduce():
    mine = tensor([1.0, 2.0]) * (RANK + 1)
    assert hvd.allreduce(mine, name="a").tolist() == [2, 4] and mine[0] == RANK + 1
    assert hvd.allreduce(mine, average=False).tolist() == [6, 12]
    ends = [hvd.allreduce(mine[0], op=op).item() for op in (hvd.Min, hvd.Max, hvd.Product)]
    assert ends == [1, 3, 6]
    assert hvd.allreduce(mine, op=hvd.Sum, prescale_factor=2, postscale_factor=0.25)[0] == 3
    assert_close(hvd.allreduce(tensor(RANK * RANK)), tensor(1))
    assert_close(hvd.allreduce(mine, compression=hvd.Compression.fp16), tensor([2.0, 4.0]))
    first, second = hvd.allreduce_async(mine), hvd.allreduce_async_(mine, op=hvd.Sum)
    assert hvd.synchronize(second) is mine and mine.tolist() == [6, 12]
    assert hvd.synchronize(first).tolist() == [2, 4] and hvd.poll(first)
    grid = torch.full((2, 2), float(RANK))
    hvd.grouped_allreduce_([grid[:, 0]])
    assert grid.tolist() == [[1, RANK]] * 2


def check_an_average_that_fits_fp16_does_not_overflow():
    large = tensor([49152.0, 1.5])
    assert hvd.allreduce(large, compression=hvd.Compression.fp16).tolist() == large.tolist()
    assert hvd.allreduce_(large.half()).tolist() == large.tolist()
    for dtype, compression in [(torch.float32, "fp16"), (torch.float16, "none")]:
        model = nn.Linear(2, 1, bias=False, dtype=dtype)
        optimizer = sgd(model, compression=getattr(hvd.Compression, compression))
        (model.weight * large.to(dtype)).sum().backward()
        optimizer.synchronize()
        assert_close(model.weight.grad[0].float(), large, rtol=1e-3, atol=0)


def check_allgather_broadcast_and_alltoall():
    assert hvd.allgather(torch.full((RANK, 2), RANK)).tolist() == [[1, 1], [2, 2], [2, 2]]
    assert hvd.synchronize(hvd.allgather_async(tensor(RANK == 1))).tolist() == [False, True, False]
    with pytest.raises(ValueError, match="rank 1"):
        hvd.allgather(torch.zeros(1, 1 + RANK))
    mine = tensor(RANK, dtype=torch.int16)
    assert hvd.broadcast(mine, root_rank=2) == 2 and mine == RANK
    assert hvd.broadcast_(mine, 1) is mine and mine == 1
    with pytest.raises(ValueError, match="root_rank is 3"):
        hvd.broadcast(mine, 3)
    assert hvd.alltoall(torch.arange(3) + 10 * RANK).tolist() == [RANK, 10 + RANK, 20 + RANK]
    received, counts = hvd.alltoall(torch.full((3,), RANK), splits=[0, 1, 2])
    assert received.tolist() == sorted([0, 1, 2] * RANK) and counts.tolist() == [RANK] * 3
    hvd.barrier()


def check_the_other_forms():
    for dtype in (torch.int16, torch.uint8, torch.bfloat16, torch.float64):
        rows = torch.arange(8).view(4, 2).to(dtype)
        share = hvd.synchronize(hvd.reducescatter_async(rows, op=hvd.Sum))
        assert_close(share, 3 * rows[[[0, 1], [2], [3]][RANK]])
        swapped = hvd.synchronize(hvd.alltoall_async(rows[:3] + RANK))
        assert_close(swapped, torch.stack([rows[RANK] + sender for sender in range(3)]))
    mixed = [tensor([3.0 * RANK] * 3), tensor([RANK] * 3), tensor([[RANK + 1.0]] * 3)]
    averages = [tensor([3.0] * 3), tensor([1] * 3), tensor([[2.0]] * 3)]
    assert_close(hvd.synchronize(hvd.grouped_allreduce_async(tensors=mixed)), averages)
    assert_close(hvd.grouped_reducescatter(mixed), [average[:1] for average in averages])
    gathered = hvd.grouped_allgather([torch.ones(RANK), tensor(RANK)])
    assert_close(gathered, [torch.ones(3), tensor([0, 1, 2])])
    assert hvd.synchronize(hvd.grouped_allreduce_async_(mixed))[1] is mixed[1]
    assert_close(mixed, averages)
    sparse = torch.eye(4)[RANK].index_fill(0, tensor(3), 1).to_sparse()
    total = hvd.sparse_allreduce_async(sparse, "sparse", hvd.Sum)()
    assert total.is_sparse and total.to_dense().tolist() == [1, 1, 1, 3]
    with torch.inference_mode():
        assert hvd.allreduce_(tensor(3.0 * RANK)) == 3
    assert hvd.allreduce(torch.empty(0, 2)).shape == (0, 2) and hvd.grouped_allreduce([]) == []


def check_names_match_in_any_order():
    values = {"loss": 1.0, "count": 100.0, "more": 5.0}
    order = [*values][RANK:] + [*values][:RANK]
    handles = {name: hvd.allreduce_async(tensor(values[name]), name=name) for name in order}
    assert {name: hvd.synchronize(handles[name]).item() for name in order} == values
    # Starting does not wait, and the operation ends with no further call.
    if RANK == 0:
        handle = hvd.allreduce_async(tensor(3.0), name="late")
        assert not hvd.poll(handle)
    hvd.barrier()
    if RANK:
        assert hvd.allreduce(tensor(0.0), name="late") == 1
    dist.barrier()
    while RANK == 0 and not hvd.poll(handle):
        pass
    first = hvd.allreduce_async(tensor(1.0), name="twice")
    hvd.barrier()
    with pytest.raises(ValueError, match="'twice' is in use"):
        hvd.allreduce_async(tensor(2.0), name="twice")
    assert hvd.synchronize(first) == hvd.allreduce(tensor(1.0), name="twice") == 1


def check_ranks_that_disagree_all_get_an_error():
    odd, one = RANK == 2, torch.ones(3)
    for call, message in [
        (
            lambda: hvd.broadcast(tensor(0 if odd else 0.76), 0, "best"),
            "broadcast 'best': the ranks disagree on the type: "
            "rank 0 has torch.float32, and rank 2 has torch.int64",
        ),
        (lambda: hvd.allreduce(torch.ones((2, 3) if odd else (3, 2))), "rank 2 has (2, 3)"),
        (lambda: hvd.allreduce(one, op=hvd.Sum if odd else None), "rank 2 has Op.Sum"),
        (lambda: hvd.allreduce(one, prescale_factor=1 + odd), "on prescale_factor"),
        (lambda: hvd.broadcast(one, 7 * odd), "on root_rank: rank 0 has 0, and rank 2 has 7"),
        (lambda: hvd.broadcast_object("x", RANK), "on root_rank"),
        (lambda: (hvd.allgather if odd else hvd.allreduce)(one), "rank 2 has allgather"),
        (lambda: hvd.grouped_allreduce([one] * (1 + odd)), "the number of tensors"),
        (lambda: hvd.alltoall(one, [1, 1, 1 + odd]), "rank 2's 3 rows cannot go to 3 as [1, 1, 2]"),
        (lambda: hvd.alltoall(torch.ones(3, 1 + odd)), "the shape of a row"),
        (lambda: hvd.reducescatter(tensor(1.0)), "a scalar has no rows"),
        (lambda: hvd.add_process_set([RANK]), "on ranks"),
        (
            lambda: hvd.sparse_allreduce_async(torch.ones(3 + odd).to_sparse(), "s", hvd.Sum)(),
            "of the dense tensor",
        ),
        (
            lambda: hvd.allreduce(one, name="b" if odd else "a"),
            "rank 0 waits for allreduce 'a', and rank 2 waits for allreduce 'b'",
        ),
    ]:
        with refused(message):
            call()
        assert hvd.allreduce(tensor(RANK)) == 1
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3 + odd))
    before = copy.deepcopy(model.state_dict())
    with refused("the shape of 1.bias: rank 0 has (3,), and rank 2 has (4,)"):
        hvd.broadcast_parameters(model.state_dict(), 0)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    optimizer = sgd(model)
    model(torch.ones(2)).sum().backward()
    with refused("the shape of 1.bias"):
        optimizer.step()
    with refused("rank 0 waits for barrier, and rank 1 waits for the gradient '3.bias.grad'"):
        sgd(network()).step() if RANK else hvd.barrier()
    with refused("on the type"):  # A reset would only meet it again.
        hvd.elastic.run(lambda _: hvd.allreduce(tensor(0 if odd else 0.5)))(
            hvd.elastic.TorchState()
        )


def check_join():
    if RANK:
        assert hvd.allreduce(tensor(3.0)) == 2
        ends = [hvd.allreduce(tensor(2), op=op) for op in (hvd.Min, hvd.Product)]
        assert ends == [2, 4] and hvd.allreduce(tensor(-2.0), op=hvd.Max) == -2
        with refused("rank 0 has called join()"):
            hvd.allgather(tensor(1))
    if RANK == 1:
        assert hvd.allreduce(tensor(3.0)) == 1
    assert hvd.join() == 1


def check_uneven_data_trains_as_one_process_would():
    """Ranks join both before and in the steady state, with an operation between two buckets."""

    def build(norm):
        model = network(600).double()
        return model.insert(1, norm(600, dtype=torch.float64))

    model, alone = build(hvd.SyncBatchNorm), build(nn.BatchNorm1d)
    optimizer, reference = sgd(model), torch.optim.SGD(alone.parameters(), 0.1, momentum=0.9)
    steps, seed = [1, 6, 4], torch.Generator(DEVICE).manual_seed(0)
    for _ in range(2):
        batches = [torch.randn(6, 2 + rank, 4, generator=seed).double() + 5 for rank in range(3)]
        for step in range(6):
            reference.zero_grad()
            joint = torch.cat([batches[rank][step] for rank in range(3) if step < steps[rank]])
            (alone(joint).tanh().sum() / 300).backward()
            reference.step()
            if step < steps[RANK]:
                optimizer.zero_grad()
                (model(batches[RANK][step]).tanh().sum() / 100).backward()
                optimizer.step()
                assert_close(gradients(model), gradients(alone))
        last = hvd.join()
        hvd.broadcast_parameters(model.state_dict(), last)
        hvd.broadcast_optimizer_state(optimizer, last)
        assert_close(model.state_dict(), alone.state_dict())
    assert_close(model.eval()(joint), alone.eval()(joint))


def check_joining_in_the_steady_state_with_no_other_call():
    weights = nn.ParameterList([torch.zeros(1)])
    optimizer = sgd(weights)
    for steps in ([3, 7, 5], [4, 4, 4], [5, 0, 3], [3, 3, 4]):
        for step in range(steps[RANK]):
            optimizer.zero_grad()
            (weights[0] * 3).backward()
            optimizer.step()
            assert weights[0].grad == sum(step < count for count in steps)
        assert steps[hvd.join()] == max(steps)


def check_sync_batch_norm_with_an_empty_batch_and_a_large_mean():
    joint = torch.randn(3, 2, 4, 4, generator=torch.Generator(DEVICE).manual_seed(0)) + 1000
    own = slice(*[(0, 0), (0, 1), (1, 3)][RANK])
    options = {"num_features": 2, "momentum": None, "affine": False}
    ours, theirs = hvd.SyncBatchNorm(**options), nn.BatchNorm2d(**options)
    assert_close(ours(joint[own]), theirs(joint)[own], rtol=0, atol=1e-3)
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=1e-3, atol=0)


def check_process_sets():
    ends, pair = hvd.ProcessSet([2, 0]), hvd.ProcessSet([1, 2])
    assert ends.size() is ends.rank() is ends.included() is None
    hvd.init(process_sets=[ends])
    assert hvd.add_process_set(pair) is pair
    assert (ends.size(), ends.rank(), ends.included()) == (2, [0, -1, 1][RANK], RANK != 1)
    if ends.included():
        late = hvd.allreduce_async(tensor(1.0 * RANK), name="x", process_set=ends)
    else:
        with pytest.raises(ValueError, match="rank 1 is not in"):
            hvd.barrier(ends)
    if pair.included():
        assert hvd.allreduce(tensor(1.0 * RANK), name="x", process_set=pair) == 1.5
        assert hvd.broadcast_object(RANK, 2, process_set=pair) == 2
        assert hvd.allgather(tensor(RANK), process_set=pair).tolist() == [1, 2]
    assert RANK == 1 or hvd.synchronize(late) == 1
    weights = nn.ParameterList([torch.zeros(1)])
    optimizer = sgd(weights, process_set=pair)
    for _ in range(4):
        optimizer.zero_grad()
        (weights[0] * RANK).backward()
        optimizer.step()
        assert weights[0].grad == (1.5 if RANK else 0)
    for ranks in ([0, 2], [0, 1, 2], [0, 0], [3], []):
        with pytest.raises(ValueError, match="process set"):
            hvd.add_process_set(ranks)
    assert hvd.remove_process_set(pair) and pair.process_set_id is None
    assert not (hvd.remove_process_set(pair) or hvd.remove_process_set(hvd.global_process_set))


def check_two_optimizers_whose_gradients_come_in_different_orders():
    models = [nn.ParameterDict({name: nn.Parameter(torch.zeros(1))}) for name in "ab"]
    optimizers = [sgd(model) for model in models]
    for _ in range(4):
        for model, factor in [(models[0], 1), (models[1], 100)][:: -1 if RANK else 1]:
            model.zero_grad()
            (next(model.parameters()) * factor).backward()
        for optimizer in optimizers:
            optimizer.step()
        assert_close([gradients(model) for model in models], [[tensor([1.0])], [tensor([100.0])]])


def check_optimizers_with_the_same_names_are_kept_apart():
    """Rank 0 leaves a weight of the first model unused, so that its gradients are ready last."""
    models = [nn.ParameterList([torch.zeros(1), torch.zeros(1)]) for _ in range(2)]
    optimizers = [sgd(model) for model in models]
    sum(models[0][: 2 if RANK else 1]).mul(3).backward()
    sum(models[1]).mul(100).backward()
    for optimizer in optimizers:
        optimizer.step()
    assert [torch.cat(gradients(model)).tolist() for model in models] == [[3, 2], [100, 100]]


def check_another_optimizer_steps_within_a_steady_step():
    """Rank 0 leaves a weight unused, so it begins to send only after the other's steps."""
    body = nn.ParameterList([torch.zeros(1), torch.zeros(1)])
    head = nn.ParameterDict({"head": nn.Parameter(torch.zeros(2))})
    often, seldom = sgd(body), sgd(head)
    for head_steps in (0, 0, 1, 0, 0, 4, 0):
        often.zero_grad()
        sum(body[: 2 if RANK else 1]).mul(3).backward()
        for _ in range(head_steps):
            seldom.zero_grad()
            (head["head"].sum() * 100 * RANK).backward()
            seldom.step()
            assert head["head"].grad.tolist() == [100, 100]
        often.step()
        assert torch.cat(gradients(body)).tolist() == [3, 2]


def check_a_broadcast_between_the_backward_pass_and_the_step():
    weights = nn.ParameterList([torch.zeros(1)])
    optimizer = sgd(weights)
    for step in range(5):
        optimizer.zero_grad()
        (weights[0] * 3 * (RANK + step)).backward()
        if step == 3:
            hvd.broadcast_optimizer_state(optimizer, 0)
        optimizer.step()
        assert weights[0].grad == 3 * (1 + step)


def check_a_rank_that_alone_drops_a_backward_pass_gets_an_error():
    for compression in (hvd.Compression.none, hvd.Compression.fp16):
        model = network()
        optimizer = sgd(model, compression=compression)
        for droppers in [(), (0, 1, 2), (0, 1, 2), (), (), (1,)]:
            optimizer.zero_grad()
            model(torch.ones(4)).sum().backward()
            if RANK not in droppers:
                optimizer.step()
        optimizer.zero_grad()
        model(torch.ones(4)).sum().backward()
        expected = pytest.raises(AssertionError, match="while others took the step")
        with expected if RANK == 1 else nullcontext():
            optimizer.step()


def check_weights_in_another_memory_format_are_refused():
    model = nn.Conv2d(2, 2, 2)
    optimizer = sgd(model)
    if RANK == 2:
        model.to(memory_format=torch.channels_last)
    model(torch.arange(8.0).view(1, 2, 2, 2)).sum().backward()
    with refused("the strides of weight: rank 0 has (8, 4, 2, 1), and rank 2 has (8, 1, 4, 2)"):
        optimizer.step()


def check_large_integers_are_scaled_exactly():
    assert hvd.allreduce(tensor(123456789), op=hvd.Sum, prescale_factor=2).item() == 6 * 123456789


def check_a_broadcast_of_no_tensors_is_refused():
    for wrong in (network(), {"model": network().state_dict()}):
        with pytest.raises(ValueError, match="holds no tensors"):
            hvd.broadcast_parameters(wrong, 0)


def check_gradients_of_exchanges():
    for exchange, expected in [
        (lambda x: hvd.allreduce(x, op=hvd.Sum), 6),
        (hvd.allgather, 2),
        (lambda x: hvd.broadcast(x, 1), 2 * (RANK == 1)),
        (hvd.alltoall, [1, 2, 3]),
        (lambda x: hvd.alltoall(x, [0, 1, 2])[0], [2, 3, 3]),
        (hvd.reducescatter, [1, 2, 3]),
        (lambda x: sum(hvd.grouped_allreduce([x, 2 * x])), 6),
    ]:
        x = torch.ones(3, requires_grad=True)
        (exchange(x).sum() * (RANK + 1)).backward()
        assert (x.grad == tensor(expected)).all()


def check_objects_parameters_and_optimizer_state():
    assert hvd.broadcast_object({"rank": RANK}, root_rank=1) == {"rank": 1}
    assert hvd.broadcast_object(lambda n=RANK: n)() == 0
    assert hvd.allgather_object("x" * RANK) == ["", "x", "xx"]
    torch.manual_seed(RANK)
    for form in ("state_dict", "named_parameters", "parameters"):
        model = nn.Sequential(nn.Conv2d(2, 2, 2), nn.BatchNorm2d(2))
        model.to(memory_format=torch.channels_last)
        hvd.broadcast_parameters(getattr(model, form)(), root_rank=0)
        same_everywhere(model.parameters())
    optimizer = torch.optim.Adam(model.parameters(), 0.1 * (RANK + 1))
    if RANK == 1:  # As when it alone has loaded a checkpoint.
        model(torch.randn(2, 2, 3, 3)).square().sum().backward()
        optimizer.step()
    hvd.broadcast_optimizer_state(optimizer, root_rank=1)
    assert optimizer.param_groups[0]["lr"] == 0.2 and len(optimizer.state) == 4
    same_everywhere(one.to(DEVICE) for state in optimizer.state.values() for one in state.values())


def check_gradients_equal_ddps():
    fp16 = {"compression": hvd.Compression.fp16, "gradient_predivide_factor": 2.0}
    for options, passes, factor, tolerance in [
        ({}, 1, 1, 1e-6),
        ({"backward_passes_per_step": 3}, 3, 1, 1e-6),
        ({"backward_passes_per_step": 3}, 2, 1, 1e-6),
        ({"op": hvd.Sum}, 1, 3, 1e-6),
        (fp16, 1, 1, 2e-3),
    ]:
        model, peer = network(600), DistributedDataParallel(network(600))
        optimizer = sgd(model, **options)
        for step in range(3):
            optimizer.zero_grad(set_to_none=not step)
            peer.zero_grad()
            peer.module.load_state_dict(model.state_dict())
            for inputs in torch.randn(passes, 5, 4):
                model(inputs).tanh().mean().backward()
                (peer(inputs).tanh().mean() * factor).backward()
            optimizer.step()
            assert_close(gradients(model), gradients(peer), rtol=0, atol=tolerance)
            same_everywhere(model.parameters())


def check_sending_overlaps_the_backward_pass_and_is_compressed():
    model = network(600)
    optimizer = sgd(model, compression=hvd.Compression.fp16)
    for _ in range(2):
        optimizer.step()
    with (
        patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sent,
        patch.object(dist, "all_gather_object", wraps=dist.all_gather_object) as compared,
    ):
        hidden, sent_before_first_layer = model[0](torch.ones(1, 4)), []
        hidden.register_hook(lambda _: sent_before_first_layer.append(sent.call_count))
        model[1:](hidden).sum().backward()
        assert sent_before_first_layer == [1] and sent.call_count == 2
        optimizer.step()
    assert [call.args[0].dtype for call in sent.call_args_list] == [torch.float16] * 2
    assert not compared.called


def check_a_weight_that_one_worker_leaves_unused():
    weights = nn.ParameterList([torch.zeros(2), torch.zeros(2)])
    optimizer = sgd(weights)
    (weights[0].sum() * RANK + (weights[1].sum() * 3 if RANK == 2 else 0)).backward()
    assert hvd.allreduce(tensor(1.0), op=hvd.Sum) == 3
    optimizer.step()
    assert_close(gradients(weights), [torch.ones(2)] * 2)


def check_clipping_closures_and_mistakes():
    model = network()
    optimizer = sgd(model)

    def backward():
        model(torch.randn(3, 4)).sum().backward()

    backward()
    optimizer.synchronize()
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    with optimizer.skip_synchronize():
        optimizer.step()
    assert max(gradient.max() for gradient in gradients(model)) == 0.01
    optimizer.step(backward)
    backward()
    optimizer.zero_grad()
    backward()
    nn.utils.clip_grad_value_(model.parameters(), 0.01)
    with pytest.warns(UserWarning, match=r"call optimizer\.synchronize"):
        optimizer.step()
    same_everywhere(model.parameters())
    backward()
    with pytest.raises(AssertionError, match="backward_passes_per_step is 1"):
        backward()
    optimizer.zero_grad()
    with pytest.raises(ValueError, match="leaves out"):
        hvd.DistributedOptimizer(optimizer, model[0].named_parameters())


def check_schedulers_unfreezing_and_a_second_optimizer():
    model = network()
    model[0].requires_grad_(False)
    plain = torch.optim.SGD(model.parameters(), 0.1)
    early = torch.optim.lr_scheduler.ExponentialLR(plain, 0.5)
    first = hvd.DistributedOptimizer(plain)
    late = torch.optim.lr_scheduler.ExponentialLR(first, 0.5)
    hvd.broadcast_optimizer_state(first, 0)
    steps = []
    first.register_step_post_hook(lambda *_: steps.append(1))

    def train(optimizer):
        for _ in range(2):
            optimizer.zero_grad()
            model(torch.randn(3, 4)).sum().backward()
            optimizer.step()
        same_everywhere(model.parameters())

    train(first)
    assert model[0].weight.grad is None
    early.step()
    late.step()
    assert first.param_groups[0]["lr"] == 0.025 and isinstance(first, torch.optim.SGD)
    model.requires_grad_(True)
    train(first)
    assert len(steps) == 4
    train(sgd(model))


def check_sparse_gradients():
    for kind, dense in [("SGD", False), ("SparseAdam", True), ("Adam", True)]:
        table = nn.Embedding(5, 1, sparse=True)
        optimizer = getattr(torch.optim, kind)(table.parameters())
        hvd.DistributedOptimizer(optimizer, sparse_as_dense=dense)
        for users, expected in [(3, [1, 1, 1, 0, 3]), (1, [1, 0, 0, 0, 1])]:
            optimizer.zero_grad()
            if users > RANK:
                (table(tensor([RANK, 4])).sum() * 3).backward()
            optimizer.step()
            assert table.weight.grad.is_sparse == (kind != "Adam")
            assert table.weight.grad.to_dense().flatten().tolist() == expected


def check_state_and_sampler():
    model = network()
    optimizer, sampler = sgd(model), ElasticSampler(range(20))
    state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, batch=RANK)
    whole = hvd.allgather(tensor([list(sampler)])).T.flatten().tolist()
    assert sorted(whole[:20]) == list(range(20)) != whole[:20] and whole[20:] == whole[:1]

    def train():
        optimizer.zero_grad()
        model(torch.randn(3, 4)).sum().backward()
        optimizer.step()
        sampler.record_batch(0, 2)
        state.batch += 1

    train()
    state.commit()
    committed = copy.deepcopy([model.state_dict(), optimizer.state_dict()["state"]])
    for _ in range(2):
        train()
        state.later = "untracked"
        state.restore()
        assert_close(
            [model.state_dict(), optimizer.state_dict()["state"]], committed, rtol=0, atol=0
        )
    assert (state.batch, state.later) == (RANK + 1, "untracked")
    assert list(sampler) == [*whole[6:20], whole[6]][RANK::3] and len(sampler) == 5
    assert sampler.state_dict() == {"epoch": 0, "processed_num": 6, "processed_num_samples": 6}
    assert sampler.processed_num == 6
    nn.init.constant_(model[0].bias, RANK)
    state.sync()
    assert state.batch == 1 and not model[0].bias.any()
    sampler.load_state_dict({"epoch": 0, "processed_num_samples": 17})  # As it was once stored.
    assert list(sampler) == [whole[17 + RANK]]
    sampler.set_epoch(1)
    assert len(sampler) == 7 and list(sampler) != whole[RANK::3]


def check_resets_that_the_script_asks_for():
    state, events = hvd.elastic.TorchState(count=RANK), []
    state.register_reset_callbacks([lambda: events.append("a"), lambda: events.append("b")])
    faults = [KeyError("mine"), HostsUpdatedInterrupt(False), HorovodInternalError()]

    @hvd.elastic.run
    def train(state, step):
        events.append(state.count)
        state.count += step
        state.commit()
        state.count += 1
        if faults:
            raise faults.pop()
        return "done"

    with pytest.raises(KeyError):
        train(state, step=10)
    assert events == [0, "a", "b", 10, "a", "b", 21]
    assert train(state, 10) == "done"


def check_what_is_missing_says_so():
    for name in ("start_timeline", "anything"):
        with pytest.raises(AttributeError, match=f"does not provide horovod.torch.{name}"):
            getattr(hvd, name)
    for name in ("horovod.mxnet", "horovod.ray", "horovod.torch.anything"):
        with pytest.raises(ImportError, match=r"gpulaunch does not provide horovod\."):
            importlib.import_module(name)
    with pytest.raises(NotImplementedError, match="Adasum"):
        sgd(network(), op=hvd.Adasum)
    assert hvd is importlib.import_module("gpulaunch_training.horovod")


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        print("passed", name)

# A call that is still under way must not spoil the exit status.
hvd.allreduce_async(torch.ones(10**7))
