"""Run by test_interface.py on three workers, as a Horovod script. Each check is for all of them."""

import copy
import importlib
import warnings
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
with pytest.raises(ValueError, match=r"hvd\.init"):
    hvd.rank()
hvd.init()
RANK = hvd.rank()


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


def check_places():
    hvd.shutdown()
    assert not hvd.is_initialized()
    hvd.init()
    places = (hvd.size(), hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size())
    assert places == (3, 0, 1, RANK, 3) and hvd.is_homogeneous() and not hvd.mpi_enabled()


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


def check_gradients_of_exchanges():
    for exchange, expected in [
        (lambda x: hvd.allreduce(x, op=hvd.Sum), 6),
        (hvd.allgather, 2),
        (lambda x: hvd.broadcast(x, 1), 2 * (RANK == 1)),
        (hvd.alltoall, [1, 2, 3]),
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
    same_everywhere(value for state in optimizer.state.values() for value in state.values())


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
        for step in range(2):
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
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sent:
        hidden, sent_before_first_layer = model[0](torch.ones(1, 4)), []
        hidden.register_hook(lambda _: sent_before_first_layer.append(sent.call_count))
        model[1:](hidden).sum().backward()
        assert sent_before_first_layer == [1] and sent.call_count == 2
        optimizer.step()
    assert [call.args[0].dtype for call in sent.call_args_list] == [torch.float16] * 2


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
    for dense in (False, True):
        table = nn.Embedding(5, 1, sparse=True)
        optimizer = sgd(table, sparse_as_dense=dense)
        (table(tensor([RANK, 4])).sum() * 3).backward()
        optimizer.synchronize()
        assert table.weight.grad.is_sparse != dense
        assert table.weight.grad.to_dense().flatten().tolist() == [1, 1, 1, 0, 3]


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
    nn.init.constant_(model[0].bias, RANK)
    state.sync()
    assert state.batch == 1 and not model[0].bias.any()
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
    for name in ("join", "anything"):
        with pytest.raises(AttributeError, match=f"does not provide horovod.torch.{name}"):
            getattr(hvd, name)
    for name in ("horovod.tensorflow.keras", "horovod.torch.sync_batch_norm"):
        with pytest.raises(ImportError, match=r"gpulaunch does not provide horovod\."):
            importlib.import_module(name)
    with pytest.raises(NotImplementedError, match="Adasum"):
        sgd(network(), op=hvd.Adasum)
    assert hvd is importlib.import_module("gpulaunch_training.horovod")


for name, check in list(globals().items()):
    if name.startswith("check_"):
        check()
        print("passed", name)
