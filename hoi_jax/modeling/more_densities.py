"""Two density heads that the paper lacks."""

import flax.linen as nn
import jax.numpy as jnp
from jax.scipy.stats import norm
from jaxtyping import Array

from hoi_jax.modeling.densities import Density, Features, Offsets, PerRole, per_role
from hoi_jax.modeling.layers import Dense, Output


def _standardise(features: Features, offsets: Offsets, roles: int, min_scale: float) -> tuple[Array, Array]:
    """Shift and scale the offsets by predicted amounts. Also gives the log of that map's determinant."""
    mean = per_role(Output(4 * roles, std=0.001, name="mean")(features), roles, 4)
    scale = min_scale + nn.softplus(per_role(Output(4 * roles, std=0.001, name="scale")(features), roles, 4))
    return (offsets[:, :, None] - mean) / scale, -jnp.log(scale).sum(-1)


class StudentT(Density):
    """A four-dimensional Student's t with a predicted mean and scale. Its tails forgive a rough mean."""

    degrees: float = 3.0
    min_scale: float = 0.1

    @nn.compact
    def log_density(self, features: Features, offsets: Offsets) -> PerRole:
        z, log_determinant = _standardise(features, offsets, self.roles, self.min_scale)
        # In four dimensions Γ((ν + 4) / 2) / (Γ(ν / 2) ν² π²) comes to this.
        peak = (self.degrees + 2) / (4 * self.degrees * jnp.pi**2)
        fall = (self.degrees + 4) / 2 * jnp.log1p((z**2).sum(-1) / self.degrees)
        return jnp.log(peak) + log_determinant - fall


class Flow(Density):
    """A conditional normalising flow: a predicted shift and scale, then affine couplings (Dinh et al., 2017)."""

    couplings: int = 4
    hidden: int = 32
    min_scale: float = 0.1

    @nn.compact
    def log_density(self, features: Features, offsets: Offsets) -> PerRole:
        z, log_determinant = _standardise(features, offsets, self.roles, self.min_scale)
        role = self.param("roles", nn.initializers.normal(0.5), (self.roles, self.hidden))
        condition = Output(self.hidden, name="condition")(features)[:, None, None] + role
        for i in range(self.couplings):
            kept, moved = z[..., :2], z[..., 2:]
            x = nn.tanh(Dense(self.hidden, name=f"hidden{i}")(kept) + condition)
            shift, log_scale = jnp.split(Output(4, name=f"coupling{i}")(x), 2, -1)
            log_scale = nn.tanh(log_scale)
            log_determinant += log_scale.sum(-1)
            # Turning by one place gives each coordinate other partners in the next coupling.
            z = jnp.roll(jnp.concatenate([kept, (moved + shift) * jnp.exp(log_scale)], -1), 1, -1)
        return norm.logpdf(z).sum(-1) + log_determinant
