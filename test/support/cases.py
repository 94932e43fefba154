"""Seeded random inputs for the property tests."""

import os
import random

import torch

# ci/sweep.sh increases the count.
SEEDS = range(int(os.environ.get("PROPERTY_CASES", "5")))


def create_random_shape(
    rng: random.Random,
    rank,
    lengths=(1, 2, 3, 5, 8, 17, 32, 33),
    long_lengths=(64, 127, 129, 600, 4097),
    max_numel=60_000,
):
    """Return a shape with one axis from `long_lengths` and the others from `lengths`."""
    while True:
        shape = [rng.choice(lengths) for _ in range(rank)]
        shape[rng.randrange(rank)] = rng.choice(long_lengths)
        if torch.Size(shape).numel() <= max_numel:
            return shape


def create_random_tensor(rng: random.Random, shape, dtype):
    """Return a tensor of `shape` with a random stride order and random padding."""
    order = rng.sample(range(len(shape)), len(shape))
    padding = rng.choice([0, 0, 3])
    storage_shape = [shape[axis] + padding for axis in order]
    if dtype.is_floating_point:
        data = torch.randn(storage_shape).to(dtype)
    else:
        data = (
            torch.randint(2, storage_shape).bool()
            if dtype == torch.bool
            else torch.randint(-9, 10, storage_shape, dtype=dtype)
        )
    view = data[tuple(slice(padding, None) for _ in shape)]
    return view.permute([order.index(axis) for axis in range(len(shape))])
