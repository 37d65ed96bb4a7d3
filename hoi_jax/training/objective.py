"""All the losses of one photo (section 3.2), from its pixels or from the feature cache."""

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from hoi_jax import losses
from hoi_jax.config import SamplingConfig, TrainConfig
from hoi_jax.modeling.faster_rcnn import FasterRCNN
from hoi_jax.modeling.model import InteractNet
from hoi_jax.ops.convolution import Maps
from hoi_jax.structures import Example, Observation, Pixels, Regions, Truth, take
from hoi_jax.training import targets
from hoi_jax.training.detector_losses import box_head_losses, rpn_losses, sample_proposals

Losses = dict[str, losses.Scalar]


def photo_losses(model: InteractNet, example: Example, key: PRNGKeyArray, config: TrainConfig) -> Losses:
    """The unweighted losses by name, for a bound model."""
    photo, truth = example
    candidate_key, choice_key, density_key, anchor_key, box_key = jax.random.split(key, 5)
    sampling = config.sampling
    if isinstance(photo, Observation):
        seen = model.cast(photo)
        chosen = _choose(model, choice_key, seen.regions, truth, sampling)
        return _branch_losses(model, density_key, seen._replace(regions=chosen), truth, sampling)

    found: Losses = {}
    maps = model.features(photo)
    weights, detector = config.loss_weights, model.detector
    learns = "detector" not in config.freeze
    proposals = None
    if isinstance(detector, FasterRCNN):
        proposals = model.propose(maps, photo, model.config.detector.train_proposals)
        if learns and not model.config.frozen_copy and (weights.rpn_objectness or weights.rpn_box):
            found |= rpn_losses(anchor_key, detector, maps, truth, sampling.anchors)

    # All the boxes are pooled at once, so that the feature maps get one gradient and not three.
    boxes = jnp.zeros((0, 4))
    if model.config.branches:
        regions = candidates(model, candidate_key, maps, photo, truth, sampling, proposals)
        chosen = _choose(model, choice_key, regions, truth, sampling)
        boxes = chosen.boxes
    if learns and model.config.frozen_copy != "detections" and (weights.classification or weights.box):
        assert isinstance(detector, FasterRCNN) and proposals is not None
        sampled = sample_proposals(box_key, proposals, truth, sampling.boxes)
        pooled, rest = jnp.split(detector.pool(maps, jnp.concatenate([boxes, sampled.boxes])), [len(boxes)])
        found |= box_head_losses(detector, rest, sampled)
    else:
        pooled = detector.pool(maps, boxes)
    if model.config.branches:
        seen = Observation(chosen._replace(features=pooled), photo.size)
        found |= _branch_losses(model, density_key, seen, truth, sampling)
    return found


def weighted_total(found: Losses, config: TrainConfig) -> losses.Scalar:
    return sum((getattr(config.loss_weights, name) * loss for name, loss in found.items()), jnp.zeros(()))


def candidates(
    model: InteractNet,
    key: PRNGKeyArray,
    maps: list[Maps],
    pixels: Pixels,
    truth: Truth,
    sampling: SamplingConfig,
    proposals: Regions | None = None,
) -> Regions:
    """The boxes from which the branches' samples are drawn."""
    jitter_key, shortlist_key = jax.random.split(key)
    if model.interaction.every_pair:
        return jax.lax.stop_gradient(model.detect(maps, pixels))
    if sampling.source == "detections":
        found = jax.lax.stop_gradient(model.detect(maps, pixels))
        proposals = targets.with_jitters(jitter_key, found, pixels.size, sampling.jitters)
    elif proposals is None:
        proposals = model.propose(maps, pixels, model.config.detector.train_proposals)
    return targets.shortlist(shortlist_key, proposals, truth, sampling.candidates)


def observe_candidates(
    model: InteractNet, example: Example, key: PRNGKeyArray, sampling: SamplingConfig
) -> Observation:
    """What the feature cache keeps of a training photo."""
    pixels, truth = example
    assert isinstance(pixels, Pixels)
    maps = model.features(pixels)
    return model.describe(maps, pixels, candidates(model, key, maps, pixels, truth, sampling))


def _choose(model: InteractNet, key: PRNGKeyArray, regions: Regions, truth: Truth, sampling: SamplingConfig) -> Regions:
    """The sampled persons, followed by the boxes to pair them with."""
    picks = targets.choose_boxes(key, regions, truth, model.vocabulary.person, sampling, model.interaction.every_pair)
    index, valid = (jnp.concatenate(parts) for parts in zip(*picks, strict=True))
    return take(regions, index)._replace(valid=valid)


def _branch_losses(
    model: InteractNet, key: PRNGKeyArray, seen: Observation, truth: Truth, sampling: SamplingConfig
) -> Losses:
    persons = model.human(take(seen.regions, slice(sampling.persons)))
    objects = take(seen.regions, slice(sampling.persons, None))
    labels = targets.pair_labels(persons.regions, objects, truth, model.vocabulary)
    wanted = targets.density_targets(key, persons.regions, truth, len(model.vocabulary.roles), sampling.targets)
    logits = model.interaction(persons, seen._replace(regions=objects), train=True)
    return {
        "action": losses.action_loss(persons.action_logits, labels.actions, labels.labelled),
        "target": losses.target_loss(model.human.density.loss(persons.features, wanted.offsets), wanted.is_target),
        "interaction": model.interaction.loss(logits, labels),
    }
