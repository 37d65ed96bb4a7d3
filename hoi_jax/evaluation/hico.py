"""HICO-DET's mean AP, as the official MATLAB code computes it."""

from typing import Any

import numpy as np
from jaxtyping import Int

from hoi_jax.data.dataset import Dataset
from hoi_jax.evaluation.ap import MIN_IOU, Judgement, Ranking, best_match, mean_of, rank
from hoi_jax.evaluation.detections import Detections
from hoi_jax.evaluation.labels import FlatLabels, flatten
from hoi_jax.ops.boxes import iou
from hoi_jax.vocabulary import positions


def class_titles(dataset: Dataset) -> list[str]:
    return [f"{hoi.verb} {hoi.object}" for hoi in dataset.classes]


def pair_classes(dataset: Dataset, labels: FlatLabels) -> Int[np.ndarray, " pairs"]:
    vocabulary = dataset.vocabulary
    titles = (f"{role.verb} {name}" for role in vocabulary.roles for name in vocabulary.objects)
    table = positions(titles, class_titles(dataset)).reshape(len(vocabulary.roles), -1)
    return table[labels.pair_role, labels.labels[labels.pair_target]]


def judge_hico(dataset: Dataset, labels: FlatLabels, detections: Detections) -> Judgement:
    found = detections.in_classes(class_titles(dataset))
    humans, targets = labels.boxes[labels.pair_person], labels.boxes[labels.pair_target]
    photo, label, photos = (
        labels.photo[labels.pair_person],
        pair_classes(dataset, labels),
        np.int64(len(dataset.photos)),
    )
    pair, overlap = best_match(
        found.label * photos + found.photo,
        label * photos + photo,
        lambda rows, pairs: np.minimum(iou(found.human[rows], humans[pairs]), iou(found.target[rows], targets[pairs])),
    )
    rankings = rank(found, np.where(overlap >= MIN_IOU, pair, -1), np.ones(len(found), bool), label, photo)
    return Judgement(found, rankings, eleven_points=True)


def score_hico(dataset: Dataset, detections: Detections) -> dict[str, Any]:
    """`known_object` is None where the labels do not say which objects each photo has."""
    default = judge_hico(dataset, flatten(dataset), detections)
    scores: dict[str, Any] = {"default": _means(dataset, default), "known_object": None}
    if all(photo.known_objects is not None for photo in dataset.photos):
        scores["known_object"] = _means(dataset, _in_known_photos(dataset, default))
    return scores


def _in_known_photos(dataset: Dataset, default: Judgement) -> Judgement:
    """Matching never looks beyond a photo, so leaving out photos leaves the other verdicts as they are."""
    has_object = np.zeros((len(dataset.vocabulary.objects), len(dataset.photos)), bool)
    for i, photo in enumerate(dataset.photos):
        has_object[photo.known_objects, i] = True
    objects = positions([hoi.object for hoi in dataset.classes], dataset.vocabulary.objects)
    rankings = {}
    for (title, ranking), number in zip(default.rankings.items(), objects, strict=True):
        kept = has_object[number, default.detections.photo[ranking.row]]
        rankings[title] = Ranking(ranking.row[kept], ranking.hit[kept], ranking.positives)
    return default._replace(rankings=rankings)


def _means(dataset: Dataset, judgement: Judgement) -> dict[str, Any]:
    per_class = judgement.per_class()
    rated = list(zip(per_class.values(), dataset.classes, strict=True))
    return {
        "full": mean_of(list(per_class.values())),
        "rare": mean_of([ap for ap, hoi in rated if hoi.rare]),
        "non_rare": mean_of([ap for ap, hoi in rated if not hoi.rare]),
        "per_class": per_class,
    }
