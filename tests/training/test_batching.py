import itertools

import pytest

from gpulaunch_training.imagenet import batching
from gpulaunch_training.imagenet.batching import EpochPlan


@pytest.mark.parametrize(
    ("workers", "written_for", "batch"), list(itertools.product([1, 3, 8, 50], [1, 4, 7], [1, 5]))
)
def test_any_worker_count_keeps_the_global_batch_without_a_larger_pass(workers, written_for, batch):
    pictures, global_batch = 101, written_for * batch
    plans = [EpochPlan(pictures, global_batch, batch, rank, workers) for rank in range(workers)]
    steps = list(zip(*(plan.steps() for plan in plans), strict=True))
    assert len(steps) == plans[0].step_count
    for number, shares in enumerate(steps):
        passes = [positions for share in shares for positions in share.passes]
        expected = range(number * global_batch, min((number + 1) * global_batch, pictures))
        assert list(itertools.chain(*passes)) == list(expected)
        assert max(map(len, passes)) <= batch
        assert all(share.passes and share.number == number + 1 for share in shares)


def test_an_epoch_continues_from_a_position_reached_with_another_batch():
    steps = EpochPlan(20, 8, 8, rank=0, workers=1).steps(position=10)
    assert [(step.number, step.positions) for step in steps] == [
        (2, range(10, 18)),
        (3, range(18, 20)),
    ]


def test_the_order_depends_on_the_seed_and_the_epoch():
    order = batching.shuffled(50, seed=1, epoch=2)
    assert sorted(order) == list(range(50))
    assert order == batching.shuffled(50, seed=1, epoch=2)
    assert order != batching.shuffled(50, seed=1, epoch=3)
    assert order != batching.shuffled(50, seed=2, epoch=2)


@pytest.mark.parametrize("workers", [1, 3, 128, 500])
def test_validation_covers_each_picture_once(workers):
    batches = batching.square_batches(50_000, 128, 224)
    shares = [batching.validation_share(batches, rank, workers) for rank in range(workers)]
    indices = [index for share in shares for batch in share for index in batch.indices]
    assert indices == list(range(50_000))
    assert max(map(len, shares)) == -(-391 // workers)


def test_rectangular_batches_take_their_mean_shape():
    batches = batching.rectangular_batches([1.5, 0.75, 1.0, 1.3, 0.65, 1.0, 90], 2, 288)
    assert batches == [
        ([4, 1], (288, 408)),
        ([2, 5], (288, 288)),
        ([3, 0], (400, 288)),
        ([6], (1152, 288)),
    ]
