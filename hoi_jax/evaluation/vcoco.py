"""V-COCO's agent AP and role AP. A user's own data is scored in the same way."""

from typing import Any

import numpy as np
from jaxtyping import Float

from hoi_jax.data.dataset import Dataset
from hoi_jax.evaluation.ap import MIN_IOU, Judgement, best_match, mean_of, rank
from hoi_jax.evaluation.detections import Detections
from hoi_jax.evaluation.labels import FlatLabels, flatten
from hoi_jax.ops.boxes import iou

LAST_PIXEL = np.array([0, 0, 1, 1])
"""Continuous corners less these are V-COCO's inclusive ones."""
NOT_IN_PAPERS = {"point instr"}
NOT_IN_19 = NOT_IN_PAPERS | {"hold obj", "look obj", "carry obj", "eat instr", "cut obj"}


def scored_roles(dataset: Dataset) -> list[str]:
    left_out = NOT_IN_PAPERS if dataset.protocol == "v-coco" else set()
    return [title for title in dataset.vocabulary.role_titles if title not in left_out]


def score_vcoco(dataset: Dataset, detections: Detections) -> dict[str, Any]:
    labels = official_labels(dataset)
    agents = judge_agents(dataset, labels, detections).per_class()
    scores: dict[str, Any] = {"agent_ap": {"mean": mean_of(list(agents.values())), "per_class": agents}}
    for scenario, judgement in enumerate(judge_roles(dataset, labels, detections), 1):
        roles = judgement.per_class()
        means = {"mean": mean_of([roles[title] for title in scored_roles(dataset)])}
        if dataset.protocol == "v-coco":
            means["mean_with_point"] = mean_of(list(roles.values()))
            means["mean_19"] = mean_of([ap for title, ap in roles.items() if title not in NOT_IN_19])
        scores[f"role_ap_scenario_{scenario}"] = {**means, "per_class": roles}
    return scores


def official_labels(dataset: Dataset) -> FlatLabels:
    """Boxes clipped to the last pixel. One that is then a pixel wide or less gets the label -1 and no pairs."""
    labels = flatten(dataset)
    limits = np.array([(photo.width - 1, photo.height - 1) * 2 for photo in dataset.photos])[labels.photo]
    corners = np.clip(labels.boxes - LAST_PIXEL, 0, limits)
    kept = (corners[:, 2:] > corners[:, :2]).all(1)
    pairs = kept[labels.pair_person] & kept[labels.pair_target]
    return FlatLabels(
        labels.photo,
        _in_float32(corners + LAST_PIXEL),
        np.where(kept, labels.labels, -1),
        labels.labelled,
        labels.actions & kept[:, None],
        *(column[pairs] for column in (labels.pair_person, labels.pair_role, labels.pair_target)),
    )


def judge_agents(dataset: Dataset, labels: FlatLabels, detections: Detections) -> Judgement:
    found = _of_classes(detections, dataset.vocabulary.verbs)
    person, counted = _find_persons(dataset, labels, found, found.label)
    doers, verbs = np.nonzero(labels.actions)
    return Judgement(found, rank(found, person, counted, verbs, labels.photo[doers]))


def judge_roles(dataset: Dataset, labels: FlatLabels, detections: Detections) -> tuple[Judgement, Judgement]:
    """Scenarios 1 and 2. Where own data gives a role several targets, each is an instance to be found."""
    vocabulary = dataset.vocabulary
    found, roles = _of_classes(detections, vocabulary.role_titles), len(vocabulary.roles)
    person, counted = _find_persons(dataset, labels, found, vocabulary.verb_of_role[found.label])
    pair, overlap = best_match(
        person * roles + found.label,
        labels.pair_person * roles + labels.pair_role,
        lambda rows, pairs: iou(_in_float32(found.target[rows]), labels.boxes[labels.pair_target[pairs]]),
    )
    hidden = labels.actions[:, vocabulary.verb_of_role]
    hidden[labels.pair_person, labels.pair_role] = False
    hidden_person, hidden_role = np.nonzero(hidden)
    positive_role = np.concatenate([labels.pair_role, hidden_role])
    positive_photo = labels.photo[np.concatenate([labels.pair_person, hidden_person])]

    def judge(accepted_if_hidden: np.ndarray | bool) -> Judgement:
        claim = np.where(overlap >= MIN_IOU, pair, -1)
        claim = np.where((person >= 0) & (pair < 0) & accepted_if_hidden, len(labels.pair_role) + person, claim)
        return Judgement(found, rank(found, claim, counted, positive_role, positive_photo))

    return judge(is_no_box(found.target)), judge(True)


def is_no_box(boxes: Float[np.ndarray, "n 4"]) -> np.ndarray:
    return np.isnan(boxes).all(1) | (boxes == LAST_PIXEL).all(1)


def _find_persons(
    dataset: Dataset, labels: FlatLabels, found: Detections, verb: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The person whom each detection rightly says does its verb, or -1; and whether the detection counts."""
    persons = np.flatnonzero(labels.labels == dataset.vocabulary.person)
    if not len(persons):
        return np.full(len(found), -1), np.ones(len(found), bool)
    boxes = _in_float32(found.human)
    nearest, overlap = best_match(
        found.photo, labels.photo[persons], lambda rows, i: iou(boxes[rows], labels.boxes[persons[i]])
    )
    person = persons[nearest]
    right = (overlap >= MIN_IOU) & labels.actions[person, verb]
    return np.where(right, person, -1), (nearest < 0) | labels.labelled[person, verb]


def _of_classes(detections: Detections, classes: tuple[str, ...]) -> Detections:
    found = detections.in_classes(classes)
    return Detections(classes, found.photo, found.label, found.human, found.target, found.score.astype(np.float32))


def _in_float32(boxes: Float[np.ndarray, "n 4"]) -> Float[np.ndarray, "n 4"]:
    """Rounded as the official script rounds its inclusive corners."""
    return (boxes - LAST_PIXEL).astype(np.float32) + LAST_PIXEL
