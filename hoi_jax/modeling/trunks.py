"""What turns a box's pooled features into one vector. Each branch has its own."""

import flax.linen as nn
from jaxtyping import Array, Float

from hoi_jax.config import DetectorConfig
from hoi_jax.modeling.layers import Dense
from hoi_jax.modeling.resnet import Stage
from hoi_jax.ops.roi_align import Pooled


class TwoLayers(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, pooled: Pooled) -> Float[Array, "boxes hidden"]:
        x = nn.relu(Dense(self.hidden, name="fc1")(pooled.reshape(len(pooled), -1)))
        return nn.relu(Dense(self.hidden, name="fc2")(x))


class Res5(nn.Module):
    config: DetectorConfig

    @nn.compact
    def __call__(self, pooled: Pooled) -> Float[Array, "boxes hidden"]:
        return Stage(self.config, 5, name="res5")(pooled).mean((1, 2))


def make_trunk(config: DetectorConfig, hidden: int) -> nn.Module:
    """A trunk without a parent, to be handed to its branch."""
    return Res5(config, parent=None) if config.kind == "c4" else TwoLayers(hidden, parent=None)
