"""The NumPy side: the cascade and HICO-DET's evaluator.

python benchmarks/host.py
"""

import numpy as np
from common import SHARED, median_seconds, sample

from hoi_jax.config_files import load_config
from hoi_jax.evaluation import Detections, load_dataset, score
from hoi_jax.evaluation.hico import class_titles, pair_classes
from hoi_jax.evaluation.labels import flatten
from hoi_jax.inference.cascade import cascade
from hoi_jax.structures import Regions, Terms

RNG = np.random.default_rng(0)


def time_cascade(name, vocabulary) -> None:
    """The worst case: all 100 box slots and all 32 person slots are full."""

    def uniform(*shape):
        return RNG.random(shape, np.float32)

    labels = np.r_[np.full(32, vocabulary.person), RNG.integers(len(vocabulary.objects), size=68)]
    found, pairs = (
        Regions(uniform(100, 4), uniform(100), labels, np.ones(100, bool)),
        (32, 100, len(vocabulary.roles)),
    )
    terms = Terms(
        found,
        np.arange(32),
        np.ones(32, bool),
        uniform(32, len(vocabulary.verbs)),
        uniform(*pairs),
        -9 * uniform(*pairs),
    )
    settings = load_config(name).inference
    (seconds,) = median_seconds(lambda: cascade(terms, vocabulary, settings), repeats=200)
    print(f"cascade, {name}: {1000 * seconds:.2f} ms a photo")


def time_scoring(hico, count: int) -> None:
    """A third of the detections are shaken true pairs, and the others have a random class."""
    labels = flatten(hico)
    pair = RNG.integers(len(labels.pair_role), size=count)
    label = np.where(RNG.random(count) < 1 / 3, pair_classes(hico, labels)[pair], RNG.integers(600, size=count))
    boxes = (
        labels.boxes[rows[pair]] + RNG.normal(0, 15, (count, 4)) for rows in (labels.pair_person, labels.pair_target)
    )
    found = Detections(class_titles(hico), labels.photo[labels.pair_person[pair]], label, *boxes, RNG.random(count))
    (seconds,) = median_seconds(lambda: score(hico, found), repeats=1)
    print(f"HICO-DET, both settings, {count:,} detections: {seconds:.2f} s")


if __name__ == "__main__":
    time_cascade("vcoco", sample("sample_all_actions").vocabulary)
    hico = load_dataset(SHARED / "data/hico-det", "test")
    time_cascade("hico_det", hico.vocabulary)
    for count in (1_000_000, 10_000_000):
        time_scoring(hico, count)
