"""Which boxes the two branches train on, and what each should say of them."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from hoi_jax.config import SamplingConfig
from hoi_jax.modeling.interactions import PairLabels
from hoi_jax.ops import boxes as box_ops
from hoi_jax.ops.sampling import Picks, best, sample
from hoi_jax.structures import Regions, Truth, take
from hoi_jax.vocabulary import Vocabulary

SAME_BOX_IOU = 0.5
JITTER = 0.1


class DensityTargets(NamedTuple):
    offsets: Float[Array, "persons targets 4"]
    is_target: Bool[Array, "persons targets roles"]


def with_jitters(key: PRNGKeyArray, found: Regions, size: Float[Array, "2"], copies: int) -> Regions:
    """Appendix B: shaken copies of each detection stand in for proposals."""
    shake = JITTER * jax.random.normal(key, (len(found.boxes), copies + 1, 4)).at[:, 0].set(0)
    boxes = box_ops.clip(box_ops.decode(shake, found.boxes[:, None]), size).reshape(-1, 4)
    return Regions(boxes, *(field.repeat(copies + 1) for field in (found.scores, found.labels, found.valid)))


def with_truth(regions: Regions, truth: Truth) -> Regions:
    true = (truth.boxes, jnp.ones(len(truth.boxes)), truth.labels, truth.valid & ~truth.crowd)
    return Regions(*(jnp.concatenate(parts) for parts in zip(regions[:4], true, strict=True)))


def shortlist(key: PRNGKeyArray, regions: Regions, truth: Truth, slots: int) -> Regions:
    """Of these boxes and the true ones, those that stand for a labelled person or a target.

    True boxes come first, and each has an even share of the other slots: a large person has far more
    proposals than a small ball.
    """
    pool = with_truth(regions, truth)
    is_target = jnp.zeros_like(truth.valid).at[truth.pairs[:, 2]].max(truth.pair_valid)
    matches = _matches(pool, truth) & (is_target | truth.labelled.any(1))
    rivals = jnp.where(matches, matches.sum(0), jnp.inf).min(1)
    wait = (jax.random.uniform(key, rivals.shape) * rivals).at[len(regions.boxes) :].set(-1)
    index, valid = best(-wait, matches.any(1), slots)
    return take(pool, index)._replace(valid=valid)


def choose_boxes(
    key: PRNGKeyArray, regions: Regions, truth: Truth, person: int, sampling: SamplingConfig, every_pair: bool
) -> tuple[Picks, Picks]:
    """Some labelled persons, and the boxes to pair them with: their true targets, or the best detections."""
    person_key, object_key = jax.random.split(key)
    if every_pair:
        is_person = _labelled(regions, truth, person).any(1) & (regions.labels == person)
        return sample(person_key, is_person, sampling.persons), best(regions.scores, regions.valid, sampling.objects)
    matches = _matches(regions, truth)
    persons = sample(person_key, (matches & truth.labelled.any(1)).any(1), sampling.persons)
    in_play = _pairs_of(matches[persons.index] & persons.valid[:, None], truth).any(0)
    return persons, sample(object_key, (matches[:, truth.pairs[:, 2]] & in_play).any(1), sampling.objects)


def pair_labels(persons: Regions, objects: Regions, truth: Truth, vocabulary: Vocabulary) -> PairLabels:
    """A box takes the union of the labels of all the true boxes that it overlaps."""
    matches = _matches(persons, truth)
    actions = (matches[:, :, None] & truth.actions).any(1)
    has_role = _pairs_of(matches, truth)[:, :, None] * jax.nn.one_hot(truth.pairs[:, 1], len(vocabulary.roles))
    is_target = _matches(objects, truth)[:, truth.pairs[:, 2]].astype(has_role.dtype)
    return PairLabels(
        labelled=_labelled(persons, truth, vocabulary.person),
        actions=actions,
        roles=jnp.einsum("hpr,op->hor", has_role, is_target) > 0,
        hidden=actions[:, vocabulary.verb_of_role] & ~has_role.any(1),
        box_valid=objects.valid,
    )


def density_targets(key: PRNGKeyArray, persons: Regions, truth: Truth, roles: int, slots: int) -> DensityTargets:
    """The offsets of each person's true targets."""
    pairs = _pairs_of(_matches(persons, truth), truth)
    picks = jax.vmap(lambda key, mask: sample(key, mask, slots))(jax.random.split(key, len(pairs)), pairs)
    role, target = truth.pairs[picks.index, 1], truth.pairs[picks.index, 2]
    offsets = box_ops.encode(truth.boxes[target], persons.boxes[:, None])
    valid = picks.valid[..., None]
    return DensityTargets(jnp.where(valid, offsets, 0), valid & (role[..., None] == jnp.arange(roles)))


def _matches(regions: Regions, truth: Truth) -> Bool[Array, "boxes truths"]:
    overlapping = box_ops.pairwise_iou(regions.boxes, truth.boxes) >= SAME_BOX_IOU
    return overlapping & regions.valid[:, None] & truth.valid & ~truth.crowd


def _labelled(regions: Regions, truth: Truth, person: int) -> Bool[Array, "boxes verbs"]:
    """The verbs that are known for each box. A false box on a labelled person is known to do none of them."""
    overlap = box_ops.pairwise_iou(regions.boxes, truth.boxes)
    overlap = jnp.where(regions.valid[:, None] & truth.valid & (truth.labels == person), overlap, 0)
    nearest = (overlap > 0) & (overlap == overlap.max(1, keepdims=True)) & ~truth.crowd
    return ((_matches(regions, truth) | nearest)[:, :, None] & truth.labelled).any(1)


def _pairs_of(matches: Bool[Array, "persons truths"], truth: Truth) -> Bool[Array, "persons pairs"]:
    return matches[:, truth.pairs[:, 0]] & truth.pair_valid
