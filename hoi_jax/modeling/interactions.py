"""Interaction heads, which score person × box × verb. These are the paper's."""

from typing import Any, ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from hoi_jax import losses
from hoi_jax.modeling.layers import Dense, Output
from hoi_jax.structures import Observation, Regions
from hoi_jax.vocabulary import Vocabulary

ACTION_PRIOR = -2.5
"""The logit at which a verb starts: few verbs apply to any one person."""


class Persons(NamedTuple):
    """Some persons, and what the human-centric branch made of them."""

    regions: Regions
    features: Float[Array, "persons dim"]
    action_logits: Float[Array, "persons verbs"]


class PairLogits(NamedTuple):
    """A head's output. `verbs` is for a head that scores verbs and gives each role its verb's score."""

    actions: Float[Array, "persons verbs"]
    roles: Float[Array, "persons boxes roles"]
    verbs: Float[Array, "persons boxes verbs"] | None = None
    hidden: Float[Array, "persons roles"] | None = None
    members: tuple[Any, ...] = ()
    """For an ensemble, each member's own logits."""


class PairLabels(NamedTuple):
    labelled: Bool[Array, "persons verbs"]
    actions: Bool[Array, "persons verbs"]
    roles: Bool[Array, "persons boxes roles"]
    hidden: Bool[Array, "persons roles"]
    box_valid: Bool[Array, " boxes"]


class InteractionHead(nn.Module):
    """The interface of an interaction head. As it stands it is no head: a pair scores as its person does."""

    vocabulary: Vocabulary
    trunk: nn.Module

    every_pair: ClassVar[bool] = False
    """Whether it trains on all of a photo's detections, or on boxes sampled from the true pairs."""

    def __call__(self, persons: Persons, seen: Observation, train: bool) -> PairLogits:
        return self._by_verb(persons, persons.action_logits[:, None].repeat(len(seen.regions.boxes), 1))

    def loss(self, logits: PairLogits, labels: PairLabels) -> losses.Scalar:
        return jnp.zeros(())

    def _by_verb(self, persons: Persons, logits: Float[Array, "persons boxes verbs"]) -> PairLogits:
        return PairLogits(persons.action_logits, logits[..., self.vocabulary.verb_of_role], logits)


class SummedLogits(InteractionHead):
    """Figure 3(c): the person's action logits plus those of the object."""

    dropout: float = 0.0

    @nn.compact
    def __call__(self, persons: Persons, seen: Observation, train: bool) -> PairLogits:
        objects = nn.Dropout(self.dropout, deterministic=not train)(self.trunk(seen.regions.features))
        return self._by_verb(persons, self.combine(persons, objects))

    def combine(self, persons: Persons, objects: Float[Array, "boxes dim"]) -> Float[Array, "persons boxes verbs"]:
        return persons.action_logits[:, None] + Output(len(self.vocabulary.verbs), name="verbs")(objects)

    def loss(self, logits: PairLogits, labels: PairLabels) -> losses.Scalar:
        assert logits.verbs is not None
        role_is_verb = nn.one_hot(self.vocabulary.verb_of_role, len(self.vocabulary.verbs))
        return losses.interaction_loss(logits.verbs, labels.roles @ role_is_verb > 0, labels.labelled)


class ConcatenatingMLP(SummedLogits):
    """Table 5: a two-layer MLP on the joined features of the person and the object."""

    hidden: int = 512

    def combine(self, persons: Persons, objects: Float[Array, "boxes dim"]) -> Float[Array, "persons boxes verbs"]:
        # A layer on a concatenation is the sum of a layer on each part, which costs O(n) and not O(n²).
        x = Dense(self.hidden, name="person")(persons.features)[:, None] + Dense(self.hidden, name="object")(objects)
        return Output(len(self.vocabulary.verbs), bias=ACTION_PRIOR, name="verbs")(nn.relu(x))
