"""An interaction head after the two-stage systems that followed the paper, such as UPT (Zhang et al., 2022).

It learns from false pairs as well as true ones, and chiefly from the classes and places of the boxes, so
it can also learn from labels that have no photos.
"""

from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hoi_jax import losses
from hoi_jax.modeling.attention import Attention, FeedForward, layer_norm
from hoi_jax.modeling.interactions import ACTION_PRIOR, InteractionHead, PairLabels, PairLogits, Persons
from hoi_jax.modeling.layers import Dense, Output
from hoi_jax.ops import boxes as box_ops
from hoi_jax.structures import Observation, Regions
from hoi_jax.vocabulary import Vocabulary

HEADS = 4
LAYERS = 2
APPEARANCE_DROPOUT = 0.3


class Opinion(NamedTuple):
    """A member's logits. The choices are "not visible", each box and, with `one_target`, "not detected"."""

    actions: Float[Array, "persons verbs"]
    targets: Float[Array, "persons choices roles"]


class Member(nn.Module):
    """Each person sees the photo as a set of tokens, one for each box and one for themselves."""

    vocabulary: Vocabulary
    dim: int
    one_target: bool

    @nn.compact
    def __call__(
        self,
        persons: Float[Array, "persons traits"],
        boxes: Float[Array, "boxes traits"],
        geometry: Float[Array, "persons boxes features"],
        regions: Regions,
        trust: Float[Array, " boxes"],
    ) -> Opinion:
        vocabulary = self.vocabulary
        classes = nn.Embed(
            len(vocabulary.objects), self.dim, embedding_init=nn.initializers.normal(0.7), name="classes"
        )
        own = Dense(self.dim, name="person")(persons)[:, None]
        pairs = own + Dense(self.dim, name="box")(boxes) + classes(regions.labels)
        pairs += Dense(self.dim, name="geometry2")(nn.relu(Dense(self.dim, name="geometry1")(geometry)))
        x = jnp.concatenate([own, pairs], 1)
        for i in range(LAYERS):
            y = layer_norm(x, f"attention_norm{i}")
            x += Attention(HEADS, name=f"attention{i}")(y, y, y, jnp.append(1, trust))
            x += FeedForward(2 * self.dim, name=f"mlp{i}")(layer_norm(x, f"mlp_norm{i}"))
        x = layer_norm(x, "norm")
        actions = Output(len(vocabulary.verbs), bias=ACTION_PRIOR, name="actions")(x[:, 0])
        targets = Output(len(vocabulary.roles), bias=ACTION_PRIOR, name="roles")(x)
        if not self.one_target:
            return Opinion(actions, targets + actions[:, None, vocabulary.verb_of_role])
        targets = jnp.where(jnp.append(True, regions.valid)[:, None], targets, -1e9)
        undetected = Output(len(vocabulary.roles), bias=ACTION_PRIOR, name="undetected")(x[:, :1])
        return Opinion(actions, jnp.concatenate([targets, undetected], 1))


class PairAttention(InteractionHead):
    """The mean logits of a few small transformers, each trained on its own loss.

    With `appearance`, each box also brings the detector's embedding or, failing that, its pooled features.
    With `one_target`, a role's boxes compete in a softmax, and a pair scores `P(verb) × P(box | verb)`.
    The attention that a box draws is weighted by its score to the power `score_power`.
    """

    members: int = 1
    dim: int = 96
    appearance: bool = True
    one_target: bool = False
    score_power: float = 0.0

    every_pair: ClassVar[bool] = True

    @nn.compact
    def __call__(self, persons: Persons, seen: Observation, train: bool) -> PairLogits:
        def traits(regions: Regions) -> Float[Array, "boxes traits"]:
            if not self.appearance:
                return box_traits(regions, seen.size)
            looks = self.trunk(regions.features) if regions.embedding is None else regions.embedding
            looks = nn.Dropout(APPEARANCE_DROPOUT, deterministic=not train)(looks)
            return jnp.concatenate([box_traits(regions, seen.size), looks], 1)

        boxes = seen.regions
        geometry = pair_geometry(persons.regions, boxes, self.vocabulary.person)
        inputs = (
            traits(persons.regions),
            traits(boxes),
            geometry,
            boxes,
            _belief(boxes) ** self.score_power * boxes.valid,
        )
        opinions = tuple(
            Member(self.vocabulary, self.dim, self.one_target, name=f"member{i}")(*inputs) for i in range(self.members)
        )
        actions = jnp.stack([opinion.actions for opinion in opinions]).mean(0)
        pairs = jnp.stack([self._pair_logits(opinion) for opinion in opinions]).mean(0)
        return PairLogits(actions, pairs[:, 1:], hidden=pairs[:, 0], members=opinions)

    def loss(self, logits: PairLogits, labels: PairLabels) -> losses.Scalar:
        verb_of_role = self.vocabulary.verb_of_role
        right = jnp.concatenate([labels.hidden[:, None], labels.roles], 1)
        labelled = labels.labelled[:, verb_of_role]

        def target_loss(targets: Float[Array, "persons choices roles"]) -> losses.Scalar:
            if not self.one_target:
                counted = labelled[:, None] & jnp.append(True, labels.box_valid)[:, None]
                return losses.all_pairs_loss(targets, right, counted)
            undetected = labels.actions[:, verb_of_role] & ~right.any(1)
            return losses.choice_loss(targets, jnp.concatenate([right, undetected[:, None]], 1), labelled)

        each = [
            target_loss(targets) + losses.action_loss(actions, labels.actions, labels.labelled)
            for actions, targets in logits.members
        ]
        return jnp.stack(each).mean()

    def _pair_logits(self, opinion: Opinion) -> Float[Array, "persons 1+boxes roles"]:
        if not self.one_target:
            return opinion.targets
        log_verb = nn.log_sigmoid(opinion.actions)[:, None, self.vocabulary.verb_of_role]
        log_pair = jnp.minimum(log_verb + nn.log_softmax(opinion.targets, axis=1)[:, :-1], -1e-6)
        return log_pair - jnp.log(-jnp.expm1(log_pair))


def box_traits(regions: Regions, size: Float[Array, "2"]) -> Float[Array, "boxes 9"]:
    """Each box's place, shape and score, at about unit scale. A box from labels alone has a score of 0."""
    log_sides = jnp.log(box_ops.sizes(regions.boxes) / size.max() + 0.01)
    aspect, scores = log_sides[:, :1] - log_sides[:, 1:], regions.scores[:, None]
    return jnp.concatenate(
        [4 * regions.boxes / jnp.tile(size, 2) - 2, log_sides + 1.5, 2 * aspect, 2 * scores, scores > 0], 1
    )


def pair_geometry(persons: Regions, boxes: Regions, person_label: int) -> Float[Array, "persons boxes 22"]:
    """Where each box lies from each person, and whether someone else is better placed to have it."""
    human, box = persons.boxes[:, None], boxes.boxes[None]
    offsets = jnp.arcsinh(2 * box_ops.encode(box, human))
    corners = jnp.arcsinh(2 * (box - jnp.tile(box_ops.centres(human), 2)) / jnp.tile(box_ops.sizes(human) + 1, 2))
    waves = jnp.concatenate([offsets[..., :2] * frequency for frequency in (2, 4)], -1)
    shared, overlap, near = box_ops.intersection(human, box), box_ops.iou(human, box), _nearness(human, box)

    trusted = boxes.valid & (_belief(boxes) > 0.5)
    is_rival = trusted & (boxes.labels == person_label) & (overlap < 0.5)
    between_boxes = _nearness(boxes.boxes[:, None], box) * (1 - jnp.eye(len(boxes.boxes)))
    rival = jnp.where(is_rival[:, :, None], between_boxes, 0).max(1)

    shares = [overlap, shared / (box_ops.area(box) + 1), shared / (box_ops.area(human) + 1), near, rival, near - rival]
    return jnp.concatenate([offsets, corners, 3 * jnp.stack(shares, -1), jnp.sin(waves), jnp.cos(waves)], -1)


def _belief(regions: Regions) -> Float[Array, " boxes"]:
    return jnp.where(regions.scores > 0, regions.scores, 1)


def _nearness(human: box_ops.Boxes, box: box_ops.Boxes) -> Float[Array, "..."]:
    distance = jnp.linalg.norm(box_ops.centres(box) - box_ops.centres(human), axis=-1)
    return 1 / (1 + distance / jnp.sqrt(box_ops.area(human) + 1))
