"""Two density heads that the paper lacks."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from hoi_jax.modeling.densities import Density, Features, Offsets, PerRole, per_role, typical_offsets
from hoi_jax.modeling.layers import Dense, Output


class _Standardising(Density):
    """A head that begins by shifting and scaling the offsets by predicted amounts."""

    min_scale: float = 0.1

    def standardise(self, features: Features, offsets: Offsets) -> tuple[Float[Array, "persons boxes roles 4"], Array]:
        """Also gives the log of that map's determinant."""
        mean, scale = (
            per_role(Output(4 * self.roles, std=0.001, name=name)(features), self.roles, 4)
            for name in ("mean", "scale")
        )
        scale = self.min_scale + nn.softplus(scale)
        return (offsets[:, :, None] - mean) / scale, -jnp.log(scale).sum(-1)

    def fit(self, offsets: list[Float[np.ndarray, "_ 4"]]) -> dict[str, np.ndarray]:
        return {"mean/bias": typical_offsets(offsets).ravel()}


class StudentT(_Standardising):
    """A four-dimensional Student's t with a predicted mean and scale. Its tails forgive a rough mean."""

    degrees: float = 3.0

    @nn.compact
    def log_density(self, features: Features, offsets: Offsets) -> PerRole:
        z, log_determinant = self.standardise(features, offsets)
        # In four dimensions Γ((ν + 4) / 2) / (Γ(ν / 2) ν² π²) comes to this.
        peak = (self.degrees + 2) / (4 * self.degrees * jnp.pi**2)
        fall = (self.degrees + 4) / 2 * jnp.log1p((z**2).sum(-1) / self.degrees)
        return jnp.log(peak) + log_determinant - fall


class Flow(_Standardising):
    """A conditional normalising flow: a predicted shift and scale, then affine couplings (Dinh et al., 2017)."""

    couplings: int = 4
    hidden: int = 32

    @nn.compact
    def log_density(self, features: Features, offsets: Offsets) -> PerRole:
        z, log_determinant = self.standardise(features, offsets)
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
