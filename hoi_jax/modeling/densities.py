"""Density heads: where a person's target lies, given how the person looks. These are the paper's."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax.scipy.stats import norm
from jaxtyping import Array, Float

from hoi_jax.config import PAPER_SIGMA
from hoi_jax.losses import smooth_l1
from hoi_jax.modeling.layers import Output

Features = Float[Array, "persons dim"]
Offsets = Float[Array, "persons boxes 4"]
PerRole = Float[Array, "persons boxes roles"]


class Density(nn.Module):
    """The interface of a density head. Subclass it, add options as fields, and write `log_density`.

    An offset is a box in the person's coordinates (equation 3). The caller does all the masking.
    """

    roles: int

    def log_density(self, features: Features, offsets: Offsets) -> PerRole:
        """The log of a density over offsets that integrates to 1, for each person and role."""
        raise NotImplementedError(f"{type(self).__name__} must define log_density")

    def loss(self, features: Features, offsets: Offsets) -> PerRole:
        """What it would cost if each offset were the true target of each role."""
        return -self.log_density(features, offsets)

    def fit(self, offsets: list[Float[np.ndarray, "_ 4"]]) -> dict[str, np.ndarray]:
        """Starting values for any parameters, by path, from each role's offsets in the training labels."""
        return {}


def per_role(outputs: Float[Array, "persons roles*k"], roles: int, *shape: int) -> Array:
    """A layer's outputs as `(persons, 1, roles, *shape)`, to broadcast against `offsets[:, :, None]`."""
    return outputs.reshape(len(outputs), 1, roles, *shape)


def typical_offsets(offsets: list[Float[np.ndarray, "_ 4"]]) -> Float[np.ndarray, "roles 4"]:
    """Each role's median. A mean that starts there has less to learn, which helps the rare roles."""
    return np.array([np.median(seen, 0) if len(seen) else np.zeros(4) for seen in offsets])


def cluster_centres(offsets: list[Float[np.ndarray, "_ 4"]], count: int) -> Float[np.ndarray, "roles count 4"]:
    """Each role's k-means, repeated where it has too few offsets."""
    from scipy.cluster.vq import kmeans  # Slow to import, and prediction does without it.

    centres = (kmeans(seen, min(count, len(seen)), seed=0)[0] if len(seen) else np.zeros(4) for seen in offsets)
    return np.array([np.resize(own, (count, 4)) for own in centres], np.float32).reshape(-1, count, 4)


def log_mixture(offsets: Offsets, logits: Array, means: Array, scales: Array | float) -> PerRole:
    """Equation 5, for parameters that end in `(roles, components)` and `(roles, components, 4)`."""
    components = norm.logpdf(offsets[:, :, None, None], means, scales).sum(-1)
    return nn.logsumexp(nn.log_softmax(logits) + components, -1)


class Gaussian(Density):
    """Equation 2: a predicted mean and a fixed σ, trained with smooth L1."""

    def setup(self) -> None:
        self.mean = Output(4 * self.roles, std=0.001)

    def _error(self, features: Features, offsets: Offsets) -> Float[Array, "persons boxes roles 4"]:
        return offsets[:, :, None] - per_role(self.mean(features), self.roles, 4)

    def log_density(self, features: Features, offsets: Offsets) -> PerRole:
        return norm.logpdf(self._error(features, offsets), scale=PAPER_SIGMA).sum(-1)

    def loss(self, features: Features, offsets: Offsets) -> PerRole:
        return smooth_l1(self._error(features, offsets))

    def fit(self, offsets: list[Float[np.ndarray, "_ 4"]]) -> dict[str, np.ndarray]:
        return {"mean/bias": typical_offsets(offsets).ravel()}


class Mixture(Density):
    """Appendix A: a mixture of diagonal Gaussians whose weights, means and scales are all predicted."""

    components: int = 2
    min_scale: float = PAPER_SIGMA

    @nn.compact
    def log_density(self, features: Features, offsets: Offsets) -> PerRole:
        count = self.roles * self.components
        shape = (self.roles, self.components, 4)
        logits = per_role(Output(count, name="weights")(features), *shape[:2])
        means = per_role(Output(4 * count, std=0.001, name="means")(features), *shape)
        scales = nn.softplus(per_role(Output(4 * count, std=0.001, name="scales")(features), *shape))
        return log_mixture(offsets, logits, means, self.min_scale + scales)

    def fit(self, offsets: list[Float[np.ndarray, "_ 4"]]) -> dict[str, np.ndarray]:
        # From any other start, one component tends to widen over all the modes and starve the rest.
        return {"means/bias": cluster_centres(offsets, self.components).ravel()}


class Clusters(Density):
    """Gaussians at the k-means of each role's training offsets, blind to the person's appearance.

    With the paper's σ this is its ablation without target localisation. With one cluster and a fitted
    scale it is the location term of Gupta and Malik's model C.
    """

    clusters: int = 2
    fit_scale: bool = False

    @nn.compact
    def log_density(self, features: Features, offsets: Offsets) -> PerRole:
        shape = (self.roles, self.clusters, 4)
        means = self.param("fixed_means", nn.initializers.zeros, shape)
        scales = self.param("fixed_scales", nn.initializers.ones, shape)
        return log_mixture(offsets, jnp.zeros(self.clusters), means, scales)

    def fit(self, offsets: list[Float[np.ndarray, "_ 4"]]) -> dict[str, np.ndarray]:
        means = cluster_centres(offsets, self.clusters)
        scales = np.full_like(means, PAPER_SIGMA)
        for role, seen in enumerate(offsets):
            if self.fit_scale and len(seen) > 1:
                nearest = ((seen[:, None] - means[role]) ** 2).sum(-1).argmin(1)
                scales[role] = np.maximum((seen - means[role, nearest]).std(0), 0.1)
        return {"fixed_means": means, "fixed_scales": scales}
