"""Cascaded inference (section 3.3) in NumPy: combine the terms of equation 1, then select by equation 4."""

import math
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from hoi_jax.config import PAPER_SIGMA, InferenceConfig
from hoi_jax.structures import Terms
from hoi_jax.vocabulary import Vocabulary

PAPER_LOG_PEAK = -2 * math.log(2 * math.pi * PAPER_SIGMA**2)


class Triplets(NamedTuple):
    """`human` and `target` index a photo's detections.

    `role` is -1 for a ⟨human, verb⟩ pair, of which there is one for every person and verb. `target` is -1
    for those, and where the target is not visible.
    """

    human: Int[np.ndarray, " n"]
    verb: Int[np.ndarray, " n"]
    role: Int[np.ndarray, " n"]
    target: Int[np.ndarray, " n"]
    score: Float[np.ndarray, " n"]


def compatibility(log_density: np.ndarray, sigma: float) -> np.ndarray:
    """The term g of any density head: `min(1, density / peak) ^ (1 / temperature)`.

    The peak is that of the paper's Gaussian and the temperature is `(σ / 0.3)²`, so for that head this
    is equation 2. A sharper head earns no more than 1, and its scores stay comparable.
    """
    return np.exp(np.minimum(log_density - PAPER_LOG_PEAK, 0) * (PAPER_SIGMA / sigma) ** 2)


def cascade(terms: Terms, vocabulary: Vocabulary, config: InferenceConfig) -> Triplets:
    found, count, verbs = terms.detections, int(terms.person_valid.sum()), len(vocabulary.verbs)
    humans = terms.persons[:count]
    human_scores = found.scores[humans, None]

    # A column for each box that a role allows, ordered so that the rivals for one choice stand together.
    boxes = np.flatnonzero(found.valid)
    boxes = boxes[np.argsort(found.labels[boxes], kind="stable")]
    role, place = np.nonzero(vocabulary.allowed[found.labels[boxes]].T | (not config.allowed_only))
    target = boxes[place]
    g = compatibility(terms.log_density[:count, target, role], config.sigma or PAPER_SIGMA)
    scores = found.scores[target] * terms.interactions[:count, target, role] * g
    scores[humans[:, None] == target] = -1
    choice = role * (len(vocabulary.objects) + 1) + (found.labels[target] + 1) * config.per_class
    if terms.hidden is not None and config.hidden_weight:
        every = np.arange(len(vocabulary.roles))
        role, target = np.append(role, every), np.append(target, np.full_like(every, -1))
        choice = np.append(choice, every * (len(vocabulary.objects) + 1))
        order = np.argsort(choice, kind="stable")
        role, target, choice = role[order], target[order], choice[order]
        scores = np.hstack([scores, config.hidden_weight * terms.hidden[:count]])[:, order]

    row, column, score = _best_of_each(scores, choice, config.targets)
    no_target = np.full(count * verbs, -1)
    return Triplets(
        human=np.concatenate([humans.repeat(verbs), humans[row]]),
        verb=np.concatenate([np.tile(np.arange(verbs), count), vocabulary.verb_of_role[role[column]]]),
        role=np.concatenate([no_target, role[column]]),
        target=np.concatenate([no_target, target[column]]),
        score=np.concatenate([(human_scores * terms.actions[:count]).ravel(), human_scores[row, 0] * score]),
    )


def _best_of_each(scores: np.ndarray, group: np.ndarray, count: int) -> tuple[np.ndarray, ...]:
    """The rows, columns and values of each row's `count` best scores in each run of `group`. Negatives are out."""
    if not scores.size:
        return np.zeros(0, int), np.zeros(0, int), np.zeros(0, np.float32)
    starts = np.flatnonzero(np.diff(group, prepend=-1))
    # The bits of a positive float32 sort as it does, so one maximum finds a score and its column together.
    packed = (scores.astype(np.float32).view(np.int32).astype(np.int64) << 32) + np.arange(len(group))[::-1]
    picks = []
    for _ in range(count):
        top = np.maximum.reduceat(packed, starts, axis=1)
        row, run = np.nonzero(top >= 0)
        column = len(group) - 1 - (top[row, run] & 0xFFFFFFFF)
        packed[row, column] = -1
        picks.append((row, column, scores[row, column]))
    return tuple(np.concatenate(parts) for parts in zip(*picks, strict=True))
