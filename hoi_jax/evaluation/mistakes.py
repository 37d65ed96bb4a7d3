"""The paper's Figure 8 made systematic: why each false positive is one."""

from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from hoi_jax.data.dataset import Dataset
from hoi_jax.evaluation.ap import MIN_IOU, Judgement, best_match
from hoi_jax.evaluation.hico import pair_classes
from hoi_jax.evaluation.labels import flatten
from hoi_jax.evaluation.vcoco import is_no_box, official_labels
from hoi_jax.ops.boxes import iou
from hoi_jax.vocabulary import positions

CAUSES = {
    "wrong person": "The person's box matches no labelled person.",
    "wrong verb": "The person is right, but is not labelled with this verb.",
    "another person's object": "The person and the verb are right, but the object is the target of someone else.",
    "wrong or badly placed object": "The person and the verb are right, but the box is not their target.",
    "duplicate": "The triplet is right, but one with a higher score has found it already.",
}
HIT = -1


def diagnose(dataset: Dataset, judgement: Judgement) -> dict[str, Int[np.ndarray, " n"]]:
    """For each row of each ranking, its place in CAUSES, or HIT."""
    found, vocabulary, hico = judgement.detections, dataset.vocabulary, dataset.protocol == "hico-det"
    labels = flatten(dataset) if hico else official_labels(dataset)
    verb_of_class = (
        positions([hoi.verb for hoi in dataset.classes], vocabulary.verbs) if hico else vocabulary.verb_of_role
    )
    photo, verbs, classes = found.photo.astype(np.int64), len(vocabulary.verbs), len(found.classes)

    def matches(keys: np.ndarray, truth_keys: np.ndarray, overlap: Callable) -> np.ndarray:
        return best_match(keys, truth_keys, overlap)[1] >= MIN_IOU

    def human(truths: np.ndarray) -> Callable:
        return lambda rows, i: iou(found.human[rows], labels.boxes[truths[i]])

    def target(rows: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        return iou(found.target[rows], labels.boxes[labels.pair_target[pairs]])

    persons, (doers, deeds) = np.flatnonzero(labels.labelled.any(1)), np.nonzero(labels.actions)
    pair_photo, pair_human = labels.photo[labels.pair_person], human(labels.pair_person)
    keys = (
        photo * classes + found.label,
        pair_photo * classes + (pair_classes(dataset, labels) if hico else labels.pair_role),
    )
    is_person = matches(photo, labels.photo[persons], human(persons))
    does_verb = matches(photo * verbs + verb_of_class[found.label], labels.photo[doers] * verbs + deeds, human(doers))
    is_right = matches(*keys, lambda rows, pairs: np.minimum(pair_human(rows, pairs), target(rows, pairs)))
    is_right |= is_no_box(found.target) & ~matches(*keys, pair_human) & (not hico)
    is_anothers = matches(
        photo, pair_photo, lambda rows, pairs: target(rows, pairs) * (pair_human(rows, pairs) < MIN_IOU)
    )
    cause = np.select([~is_person, ~does_verb, is_right, is_anothers], [0, 1, 4, 2], 3)
    return {name: np.where(ranking.hit, HIT, cause[ranking.row]) for name, ranking in judgement.rankings.items()}
