"""Keras under HorovodRunner, beside one process that trains on the joint batches."""

import os
from pathlib import Path

import horovod.tensorflow.keras as hvd
import keras
import numpy as np
from numpy.testing import assert_allclose, assert_array_equal
from sparkdl import HorovodRunner

random = np.random.default_rng(0)
INPUTS, TARGETS = random.integers(6, size=(16, 2)), random.normal(size=(16, 1)).astype("float32")


def build(seed):
    keras.utils.set_random_seed(seed)
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input((2,), dtype="int32"),
            layers.Embedding(6, 3),
            layers.Flatten(),
            layers.Dense(1),
        ]
    )


def train():
    hvd.init()
    rank, model = hvd.rank(), build(seed=hvd.rank())
    model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(0.2, momentum=0.5)), "mse")
    callbacks = [
        hvd.callbacks.BroadcastGlobalVariablesCallback(0),
        hvd.callbacks.MetricAverageCallback(),
        hvd.callbacks.LearningRateWarmupCallback(initial_lr=0.2, warmup_epochs=2),
    ]
    if rank == 0:
        callbacks.append(keras.callbacks.ModelCheckpoint("last.keras"))
    own = {"x": INPUTS[rank::2], "y": TARGETS[rank::2], "batch_size": 4, "verbose": 0}
    history = model.fit(**own, epochs=3, shuffle=False, callbacks=callbacks).history
    everyones = hvd.allgather_object((os.uname().nodename, model.get_weights(), history))
    checkpoint = Path("last.keras").read_bytes() if rank == 0 else None
    resume_on_rank_0(own)
    overflow_on_rank_1()
    accumulate()
    assert np.asarray(hvd.allgather([rank])).tolist() == [0, 1]
    assert (float(hvd.allreduce(1.0 + rank)), int(hvd.broadcast(7 * rank, 1))) == (1.5, 7)
    return everyones, checkpoint


def resume_on_rank_0(own):
    if hvd.rank() == 0:
        model = hvd.load_model("last.keras")
        model.evaluate(**own)  # Alone.
    else:
        model = build(seed=5)
        model.compile(hvd.DistributedOptimizer(keras.optimizers.SGD(1.0, momentum=0.5)), "mse")
    model.fit(**own, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert int(model.optimizer.iterations.numpy()) == 8
    for first, second in zip(*hvd.allgather_object(model.get_weights()), strict=True):
        assert_array_equal(first, second)


def overflow_on_rank_1():
    weight, inner = keras.Variable([0.0]), hvd.DistributedOptimizer(keras.optimizers.SGD(1.0))
    optimizer = keras.optimizers.LossScaleOptimizer(inner, initial_scale=4.0)
    for gradient in ([1.0, np.inf], [2.0, 6.0]):
        optimizer.apply([keras.ops.array([gradient[hvd.rank()]])], [weight])
    assert weight.numpy() == -2  # One step, with the scale halved.


def accumulate():
    weight = keras.Variable([0.0])
    optimizer = hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), backward_passes_per_step=2)
    for expected in (0, -3):
        optimizer.apply([keras.ops.array([1.0 + hvd.rank()])], [weight])
        assert weight.numpy() == expected


everyones, checkpoint = HorovodRunner(np=2).run(train)

# Momentum as the warm-up's paper has it: the rate multiplies the whole velocity.
alone, losses = build(seed=0), []
alone.compile(keras.optimizers.SGD(1.0), "mse")
velocities = [0, 0, 0]
for rate, start in zip([0.125, 0.15, 0.175, 0.2, 0.2, 0.2], [0, 8] * 3, strict=True):
    before, rows = alone.get_weights(), slice(start, start + 8)
    alone.reset_metrics()
    losses.append(alone.train_on_batch(INPUTS[rows], TARGETS[rows]))
    gradients = [old - new for old, new in zip(before, alone.get_weights(), strict=True)]
    velocities = [0.5 * v + g for v, g in zip(velocities, gradients, strict=True)]
    alone.set_weights([w - rate * v for w, v in zip(before, velocities, strict=True)])

Path("back.keras").write_bytes(checkpoint)
saved = keras.models.load_model("back.keras").get_weights()
for _, weights, history in everyones:
    assert_allclose(history["loss"], np.reshape(losses, (3, 2)).mean(1), atol=1e-5)
    assert_allclose(history["lr"], [0.15, 0.2, 0.2], atol=1e-6)
    for own, stored, expected in zip(weights, saved, alone.get_weights(), strict=True):
        assert_array_equal(own, stored)
        assert_allclose(own, expected, atol=1e-5)
print("trained alike on", *(host for host, *_ in everyones))
