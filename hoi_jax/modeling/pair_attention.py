"""An interaction head after the two-stage systems that followed the paper, such as UPT (Zhang et al., 2022)."""

from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from hoi_jax import losses
from hoi_jax.modeling.attention import Attention, FeedForward, layer_norm
from hoi_jax.modeling.interactions import ACTION_PRIOR, InteractionHead, PairLabels, PairLogits, Persons
from hoi_jax.modeling.layers import Dense, Output
from hoi_jax.ops import boxes as box_ops
from hoi_jax.structures import Observation, Regions

PAIR_PRIOR = -2.5
HEADS = 4


class PairAttention(InteractionHead):
    """Each person sees the photo as a set of tokens, one for each box and one for themselves."""

    dim: int = 96
    layers: int = 2
    dropout: float = 0.3
    gamma: float = 0.0
    off: str = ""

    every_pair: ClassVar[bool] = True

    @nn.compact
    def __call__(self, persons: Persons, seen: Observation, train: bool) -> PairLogits:
        off = self.off.split(",")
        boxes, people, verb_of_role = seen.regions, persons.regions, self.vocabulary.verb_of_role
        drop = nn.Dropout(self.dropout, deterministic=not train)
        person = self._describe(
            people, None if "personfeat" in off else persons.features, seen.size, drop, "person"
        )
        box = self._describe(
            boxes, None if "boxfeat" in off else self.trunk(boxes.features), seen.size, drop, "box"
        )
        if "class" not in off:
            box += nn.Embed(
                len(self.vocabulary.objects),
                self.dim,
                name="classes",
                embedding_init=nn.initializers.normal(0.7),
            )(boxes.labels)
        if "context" not in off:
            ctx = seen.context.astype(jnp.float32)
            person += Dense(self.dim, name="context")(drop(ctx.mean(0)))
        if "+xattn" in off:
            ctx = drop(seen.context.astype(jnp.float32))
            ctx = Dense(self.dim)(ctx) + self.param("pos", nn.initializers.normal(0.3), (len(ctx), self.dim))
            person += Attention(HEADS)(layer_norm(person, "q"), ctx, ctx, None)
        pairs = box + person[:, None]
        if "geometry" not in off:
            geometry = pair_geometry(people, boxes, self.vocabulary.person)
            pairs += Dense(self.dim, name="geometry2")(nn.relu(Dense(self.dim, name="geometry1")(geometry)))
        x, valid = jnp.concatenate([person[:, None], pairs], 1), jnp.append(True, boxes.valid)
        for i in range(self.layers):
            if "attention" not in off:
                y = layer_norm(x, f"attention_norm{i}")
                x += Attention(HEADS, name=f"attention{i}")(y, y, y, valid)
            x += FeedForward(2 * self.dim, name=f"mlp{i}")(layer_norm(x, f"mlp_norm{i}"))
        x = layer_norm(x, "norm")
        actions = Output(len(self.vocabulary.verbs), bias=ACTION_PRIOR, name="actions")(x[:, 0])
        roles = Output(len(verb_of_role), bias=PAIR_PRIOR, name="roles")(x) + actions[:, None, verb_of_role]
        return PairLogits(actions, roles[:, 1:], hidden=roles[:, 0])

    def _describe(self, regions, features, size, drop, name):
        place = regions.boxes / jnp.tile(size, 2)
        log_sides = jnp.log(box_ops.sizes(regions.boxes) / size.max() + 0.01)
        parts = [
            4 * place - 2,
            log_sides + 1.5,
            2 * (log_sides[:, :1] - log_sides[:, 1:]),
            2 * regions.scores[:, None],
            (regions.scores > 0)[:, None],
        ]
        x = Dense(self.dim, name=f"{name}_place")(jnp.concatenate(parts, 1))
        if features is not None:
            x += Dense(self.dim, name=f"{name}_features")(drop(features.astype(jnp.float32)))
        if regions.embedding is not None and "embedding" not in self.off.split(","):
            x += Dense(self.dim, nn.initializers.normal(0.01), name=f"{name}_embedding")(
                drop(regions.embedding)
            )
        return x

    def loss(self, logits: PairLogits, labels: PairLabels) -> losses.Scalar:
        assert logits.hidden is not None
        labelled = labels.labelled[:, None, self.vocabulary.verb_of_role]
        counted = labelled & jnp.append(True, labels.box_valid)[:, None]
        if "negatives" in self.off.split(","):
            counted &= jnp.concatenate([labels.hidden[:, None] | True, labels.roles], 1).any(
                -1, keepdims=True
            )
        pairs = losses.all_pairs_loss(
            jnp.concatenate([logits.hidden[:, None], logits.roles], 1),
            jnp.concatenate([labels.hidden[:, None], labels.roles], 1),
            counted,
            self.gamma,
        )
        return pairs + losses.action_loss(logits.actions, labels.actions, labels.labelled)


def pair_geometry(
    persons: Regions, boxes: Regions, person_label: int
) -> Float[Array, "persons boxes features"]:
    """Where each box lies from each person, and whether someone else is better placed to have it."""
    human, box = persons.boxes[:, None], boxes.boxes[None]
    offsets = jnp.arcsinh(2 * box_ops.encode(box, human))
    corners = jnp.arcsinh(
        2 * (box - jnp.tile(box_ops.centres(human), 2)) / jnp.tile(box_ops.sizes(human) + 1, 2)
    )
    shared = box_ops.intersection(human, box)
    overlap = box_ops.iou(human, box)
    near = _nearness(human, box)
    is_rival = (
        boxes.valid & (boxes.labels == person_label) & ((boxes.scores > 0.5) | (boxes.scores == 0))
    ) & (overlap < 0.5)
    others = _nearness(boxes.boxes[:, None], box) * (1 - jnp.eye(len(boxes.boxes)))
    rival = jnp.where(is_rival[:, :, None], others, 0).max(1)
    single = [
        overlap,
        shared / (box_ops.area(box) + 1),
        shared / (box_ops.area(human) + 1),
        near,
        rival,
        near - rival,
    ]
    waves = jnp.concatenate([offsets[..., :2] * frequency for frequency in (2, 4)], -1)
    return jnp.concatenate([offsets, corners, 3 * jnp.stack(single, -1), jnp.sin(waves), jnp.cos(waves)], -1)


def _nearness(human: Array, box: Array) -> Array:
    distance = jnp.linalg.norm(box_ops.centres(box) - box_ops.centres(human), axis=-1)
    return 1 / (1 + distance / jnp.sqrt(box_ops.area(human) + 1))
