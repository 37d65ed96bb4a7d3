"""The feature pyramid network (Lin et al., 2017)."""

import flax.linen as nn

from hoi_jax.modeling.layers import Conv
from hoi_jax.ops.convolution import Maps


class FPN(nn.Module):
    channels: int

    @nn.compact
    def __call__(self, stages: list[Maps]) -> list[Maps]:
        """P2 to P6 from res2 to res5."""
        pyramid: list[Maps] = []
        above = None
        for number, stage in reversed(list(enumerate(stages))):
            merged = Conv(self.channels, 1, name=f"lateral{number}")(stage)
            if above is not None:
                merged += above.repeat(2, 0).repeat(2, 1)
            pyramid.insert(0, Conv(self.channels, 3, name=f"output{number}")(merged))
            above = merged
        return [*pyramid, pyramid[-1][::2, ::2]]
