"""Detections for labels that have no photo, made from the detector's errors on photos that we do have.

A head that has only seen true boxes trusts every box. Here each true box borrows what the detector made of a
like box elsewhere: nothing, a shifted copy, duplicates, a wrong class, or false boxes nearby.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hoi_jax.data.dataset import Photo, ScoredBoxes
from hoi_jax.ops import boxes as box_ops

LIKE_BOXES = 12
ERRORS_PER_BOX = 6
SAME_CLASS = -1


class _Errors(NamedTuple):
    """The best detections around each true box, relative to it. A spare slot has a score of 0."""

    offsets: Float[np.ndarray, "truths slots 4"]
    scores: Float[np.ndarray, "truths slots"]
    labels: Int[np.ndarray, "truths slots"]


class Imitator:
    def __init__(self, examples: Iterable[tuple[Photo, ScoredBoxes]]) -> None:
        """Each example is a photo that has true boxes, and its detections by falling score."""
        parts = [(*_traits(photo), *_errors(photo, found)) for photo, found in examples]
        self._sides, self._labels, *errors = map(np.concatenate, zip(*parts, strict=True))
        self._errors = _Errors(*errors)
        self._like_boxes = functools.cache(self._find_like_boxes)

    def detect(self, photo: Photo, rng: np.random.Generator) -> ScoredBoxes:
        like = self._like_boxes(photo)
        lender = like[np.arange(len(like)), rng.integers(like.shape[1], size=len(like))]
        offsets, scores, labels = (column[lender] for column in self._errors)
        offsets[..., 0] *= rng.choice([-1, 1], (len(like), 1))
        boxes = box_ops.decode(offsets, photo.boxes[~photo.crowd, None])
        labels = np.where(labels == SAME_CLASS, photo.labels[~photo.crowd, None], labels)
        return ScoredBoxes(*(column[scores > 0] for column in (boxes, scores, labels)))

    def _find_like_boxes(self, photo: Photo) -> Int[np.ndarray, "truths like"]:
        sides, labels = _traits(photo)
        unlike = np.abs(sides[:, None] - self._sides).sum(-1) + (labels[:, None] != self._labels)
        count = min(LIKE_BOXES, len(self._labels))
        return np.sort(np.argpartition(unlike, count - 1)[:, :count])


def _traits(photo: Photo) -> tuple[Float[np.ndarray, "truths 2"], Int[np.ndarray, " truths"]]:
    """What decides how hard a box is to detect: its sides, in logarithms, and its class."""
    sides = box_ops.sizes(photo.boxes[~photo.crowd]) / max(photo.width, photo.height)
    return np.log(sides + 1e-3).astype(np.float32), photo.labels[~photo.crowd]


def _errors(photo: Photo, found: ScoredBoxes) -> _Errors:
    boxes, labels = photo.boxes[~photo.crowd], photo.labels[~photo.crowd]
    offsets, same_class = box_ops.encode(found.boxes[:, None], boxes), found.labels[:, None] == labels
    distance = np.log1p(np.linalg.norm(offsets, axis=-1)) - box_ops.pairwise_iou(found.boxes, boxes) - same_class / 2
    nearest, shape = distance.argmin(1), (len(boxes), ERRORS_PER_BOX)
    errors = _Errors(np.zeros((*shape, 4)), np.zeros(shape), np.zeros(shape, np.int32))
    for truth in np.unique(nearest):
        own = np.flatnonzero(nearest == truth)[:ERRORS_PER_BOX]
        errors.offsets[truth, : len(own)] = offsets[own, truth]
        errors.scores[truth, : len(own)] = found.scores[own]
        errors.labels[truth, : len(own)] = np.where(same_class[own, truth], SAME_CLASS, found.labels[own])
    return errors
