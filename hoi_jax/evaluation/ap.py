"""Matching, ranking and average precision, for every protocol."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hoi_jax.evaluation.detections import Detections

MIN_IOU = 0.5
# As MATLAB spells 0:0.1:1. NumPy's ranges differ in the last bit, which changes scores.
ELEVEN_POINTS = (0, 0.1, 0.2, 0.30000000000000004, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 1)
_CHUNK = 1 << 16


class Ranking(NamedTuple):
    """One class's detections by falling score. `row` indexes the table that was judged."""

    row: Int[np.ndarray, " n"]
    hit: Bool[np.ndarray, " n"]
    positives: Int[np.ndarray, " _"]
    """The photo of each true instance."""


class Judgement(NamedTuple):
    """Which detections are right under one setting of a protocol."""

    detections: Detections
    rankings: dict[str, Ranking]
    eleven_points: bool = False

    def per_class(self) -> dict[str, float | None]:
        """AP in percent, or None for a class without positives."""
        return {
            name: 100 * float(average_precision(ranking.hit, len(ranking.positives), self.eleven_points))
            if len(ranking.positives)
            else None
            for name, ranking in self.rankings.items()
        }


def best_match(
    keys: Int[np.ndarray, " n"],
    truth_keys: Int[np.ndarray, " m"],
    overlap: Callable[[np.ndarray, np.ndarray], np.ndarray],
) -> tuple[Int[np.ndarray, " n"], Float[np.ndarray, " n"]]:
    """For each row, the truth with the same key that overlaps it most, the first on a tie; -1 if there is none."""
    order = np.argsort(truth_keys, kind="stable")
    known, first, count = np.unique(truth_keys[order], return_index=True, return_counts=True)
    best, most = np.full(len(keys), -1), np.full(len(keys), -1.0)
    for start in range(0, len(keys) if len(known) else 0, _CHUNK):
        chunk = keys[start : start + _CHUNK]
        group = np.minimum(np.searchsorted(known, chunk), len(known) - 1)
        rows = np.flatnonzero(known[group] == chunk)
        rows, group = rows + start, group[rows]
        # Each pass tries the next truth of every row that has one left.
        for nth in range(count.max()):
            rows, group = rows[left := count[group] > nth], group[left]
            truth = order[first[group] + nth]
            with np.errstate(invalid="ignore"):
                value = np.nan_to_num(overlap(rows, truth))
            better = value > most[rows]
            best[rows[better]], most[rows[better]] = truth[better], value[better]
    return best, most


def rank(
    detections: Detections,
    claim: Int[np.ndarray, " n"],
    counted: Bool[np.ndarray, " n"],
    positive_label: Int[np.ndarray, " positives"],
    positive_photo: Int[np.ndarray, " positives"],
) -> dict[str, Ranking]:
    """`claim` is the true instance that a detection matches, or -1. The best-scored claimant alone is a hit.

    Equal scores go by photo and then by row.
    """
    rankings, classes = {}, detections.classes
    for label, rows in enumerate(rows_by_label(detections.label, classes)):
        rows = rows[counted[rows]]
        rows = rows[np.lexsort((detections.photo[rows], -detections.score[rows]))]
        claims = claim[rows]
        claimants = np.flatnonzero(claims >= 0)
        hit = np.zeros(len(rows), bool)
        hit[claimants[np.unique(claims[claimants], return_index=True)[1]]] = True
        rankings[classes[label]] = Ranking(rows, hit, positive_photo[positive_label == label])
    return rankings


def rows_by_label(label: Int[np.ndarray, " n"], classes: Sequence[str]) -> list[np.ndarray]:
    # On 16 bits NumPy's stable sort is a radix sort, which takes linear time.
    order = np.argsort(label.astype(np.min_scalar_type(len(classes))), kind="stable")
    edges = [0, *np.cumsum(np.bincount(label, minlength=len(classes)))]
    return [order[start:end] for start, end in itertools.pairwise(edges)]


def precision_envelope(
    hit: Bool[np.ndarray, " n"], weight: Float[np.ndarray, "*samples n"] | None = None
) -> tuple[Float[np.ndarray, "*samples hits"], Float[np.ndarray, "*samples hits"]]:
    """At each hit, the count of hits so far and the best precision from there on."""
    weight = np.ones(len(hit)) if weight is None else weight
    found = np.cumsum(weight[..., hit], -1)
    precision = found / np.maximum(np.cumsum(weight, -1)[..., hit], 1)
    return found, np.maximum.accumulate(precision[..., ::-1], -1)[..., ::-1]


def average_precision(
    hit: Bool[np.ndarray, " n"],
    positives: int | Float[np.ndarray, "*samples"],
    eleven_points: bool = False,
    weight: Float[np.ndarray, "*samples n"] | None = None,
) -> Float[np.ndarray, "*samples"]:
    """The area under the precision envelope, or its mean at eleven recalls. `weight` counts rows repeatedly."""
    found, precision = precision_envelope(hit, weight)
    recall = found / np.maximum(positives, 1)[..., None]
    if eleven_points:
        return np.mean([np.max(precision * (recall >= point), -1, initial=0) for point in ELEVEN_POINTS], 0)
    return (np.diff(recall, prepend=0) * precision).sum(-1)


def mean_of(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None
