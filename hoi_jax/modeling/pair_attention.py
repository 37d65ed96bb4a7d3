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

PAIR_PRIOR = -5.0


class PairAttention(InteractionHead):
    """Each person sees the photo as a set of tokens, one for each box and one for themselves."""

    dim: int = 128
    layers: int = 2
    dropout: float = 0.3
    gamma: float = 0.0
    off: str = ""

    every_pair: ClassVar[bool] = True

    @nn.compact
    def __call__(self, persons: Persons, seen: Observation, train: bool) -> PairLogits:
        raise NotImplementedError
