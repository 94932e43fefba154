"""The untuned set: a seeded sample of fragments of real models, at sizes that no heuristic was tuned for."""

import itertools
import random
from collections.abc import Iterator, Sequence
from typing import Any

from .fragments import FRAGMENTS, Fragment
from .models import DynamicSize, create_input_factory
from .workloads import Workload

CASE_COUNT = 45
SIZE_CLASSES = ("tiny", "usual", "ragged", "dynamic", "tenfold")


def _cycle_shuffled[Item](items: Sequence[Item], rng: random.Random) -> Iterator[Item]:
    """Yield random permutations of `items` indefinitely, so that all items occur about equally often."""
    while True:
        yield from rng.sample(items, len(items))


def _sample_batch_and_length(fragment: Fragment, size: str, rng: random.Random) -> tuple[int, int]:
    batch, length = fragment.batch, fragment.length
    if size == "tiny":
        return rng.randint(1, 4), rng.randint(2, 16)
    if size in ("usual", "tenfold"):
        return batch * (10 if size == "tenfold" else 1), length
    batch, length = rng.randint(batch // 2 + 1, 2 * batch) | 1, rng.randint(length // 2, length * 5 // 4) | 1
    return (DynamicSize(batch), DynamicSize(length)) if size == "dynamic" else (batch, length)


def sample_workloads(seed: int) -> list[Workload]:
    """Return the workloads of draw `seed`. Each workload's family is its size class."""
    rng = random.Random(seed)
    dimensions: list[Sequence[Any]] = [FRAGMENTS, SIZE_CLASSES, (False, True), ("default", "dvm")]
    choices = zip(*(_cycle_shuffled(values, rng) for values in dimensions))
    cases = []
    for index, (fragment, size, training, backend) in enumerate(itertools.islice(choices, CASE_COUNT)):
        source, training = rng.choice(fragment.sources), training and fragment.supports_training
        fn, specs = fragment.build(source, *_sample_batch_and_length(fragment, size, rng))
        name = f"{index:02}-{fragment.build.__name__}-{source.name}-{size}{'-train' * training}"
        cases.append(
            Workload(size, name, fn, create_input_factory(specs, training), backward=training, backend=backend)
        )
    return cases
