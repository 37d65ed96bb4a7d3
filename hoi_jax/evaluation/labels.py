"""A data set's labels as flat arrays, for matching all its photos at once."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from hoi_jax.data.dataset import Dataset


class FlatLabels(NamedTuple):
    photo: Int[np.ndarray, " boxes"]
    boxes: Float[np.ndarray, "boxes 4"]
    labels: Int[np.ndarray, " boxes"]
    labelled: Bool[np.ndarray, "boxes verbs"]
    actions: Bool[np.ndarray, "boxes verbs"]
    pair_person: Int[np.ndarray, " pairs"]
    pair_role: Int[np.ndarray, " pairs"]
    pair_target: Int[np.ndarray, " pairs"]


def flatten(dataset: Dataset) -> FlatLabels:
    photos = dataset.photos
    counts = np.array([len(photo.boxes) for photo in photos])
    person, role, target = np.concatenate([photo.pairs for photo in photos]).T
    shift = np.repeat(np.cumsum(counts) - counts, [len(photo.pairs) for photo in photos])
    boxes, labels, labelled, actions = (
        np.concatenate([getattr(photo, name) for photo in photos])
        for name in ("boxes", "labels", "labelled", "actions")
    )
    return FlatLabels(
        np.repeat(np.arange(len(photos)), counts),
        boxes,
        labels,
        labelled,
        actions,
        person + shift,
        role,
        target + shift,
    )
