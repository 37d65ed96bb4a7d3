"""Faster R-CNN's four losses on one photo."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from hoi_jax import losses
from hoi_jax.modeling.faster_rcnn import OFFSET_SCALE, FasterRCNN
from hoi_jax.ops import boxes as box_ops
from hoi_jax.ops.convolution import Maps
from hoi_jax.ops.matching import inside_crowd, match
from hoi_jax.ops.roi_align import Pooled
from hoi_jax.ops.sampling import sample_balanced
from hoi_jax.structures import Regions, Truth
from hoi_jax.training.targets import with_truth
from hoi_jax.vocabulary import positions


class Sampled(NamedTuple):
    index: Int[Array, " slots"]  # type: ignore[assignment]
    boxes: Float[Array, "slots 4"]
    labels: Int[Array, " slots"]
    offsets: Float[Array, "slots 4"]
    positive: Bool[Array, " slots"]
    valid: Bool[Array, " slots"]


class Rule(NamedTuple):
    low: float
    high: float
    keep_best: bool
    positive_share: float


ANCHORS = Rule(0.3, 0.7, True, 0.5)
PROPOSALS = Rule(0.5, 0.5, False, 0.25)


def rpn_losses(
    key: PRNGKeyArray, detector: FasterRCNN, maps: list[Maps], truth: Truth, slots: int
) -> dict[str, losses.Scalar]:
    anchors = jnp.concatenate(detector.rpn.anchors(maps))
    sampled = _sample(key, anchors, jnp.ones(len(anchors), bool), truth, ANCHORS, slots)
    logits, offsets = detector.rpn.at(maps, sampled.index)
    return {
        "rpn_objectness": losses.objectness_loss(logits, sampled.positive, sampled.valid),
        "rpn_box": losses.box_loss(offsets, sampled.offsets, sampled.positive, sampled.valid),
    }


def sample_proposals(key: PRNGKeyArray, proposals: Regions, truth: Truth, slots: int) -> Sampled:
    pool = with_truth(proposals, truth)
    return _sample(key, pool.boxes, pool.valid, truth, PROPOSALS, slots)


def box_head_losses(detector: FasterRCNN, pooled: Pooled, sampled: Sampled) -> dict[str, losses.Scalar]:
    logits, offsets = detector.box_head(pooled)
    class_of_label = jnp.asarray(positions(detector.objects, detector.classes))
    classes = jnp.where(sampled.positive, class_of_label[sampled.labels], 0)
    offsets = offsets[jnp.arange(len(classes)), classes]
    return {
        "classification": losses.classification_loss(logits, classes, sampled.valid),
        "box": losses.box_loss(offsets, sampled.offsets * OFFSET_SCALE, sampled.positive, sampled.valid),
    }


def _sample(key: PRNGKeyArray, boxes: Array, valid: Array, truth: Truth, rule: Rule, slots: int) -> Sampled:
    def overlaps(some: Array) -> Float[Array, "truths boxes"]:
        return jnp.where((truth.valid & ~truth.crowd)[:, None], box_ops.pairwise_iou(truth.boxes, some), 0)

    positive, negative = match(overlaps(boxes), rule.low, rule.high, rule.keep_best)
    negative &= ~inside_crowd(boxes, truth.boxes, truth.valid & truth.crowd)
    picks, positive = sample_balanced(key, positive & valid, negative & valid, slots, rule.positive_share)
    chosen = boxes[picks.index]
    own = overlaps(chosen).argmax(0)
    offsets = box_ops.encode(truth.boxes[own], chosen)
    return Sampled(picks.index, chosen, truth.labels[own], offsets, positive, picks.valid)
