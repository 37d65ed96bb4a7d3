"""The contract of a density head, as a test that anyone can import."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.scipy.stats import norm

from hoi_jax.losses import target_loss
from hoi_jax.modeling.densities import Density

ROLES, DIM, PERSONS, SCALE = 3, 8, 2048, 0.4


def check_density(head: type[Density], *, uses_features: bool = True, **options: Any) -> None:
    """Raise AssertionError, saying why, unless `head(roles, **options)` keeps the contract.

    Pass `uses_features=False` for a head that is blind to the person by design.
    """
    density = head(roles=ROLES, **options)
    rng = np.random.default_rng(0)
    features, offsets, means = _known_distribution(rng, uses_features)
    weights = flatten_dict(
        density.init(jax.random.key(0), features, offsets, method="log_density").get("params", {}), sep="/"
    )
    weights |= density.fit([np.asarray(offsets[:, role]) for role in range(ROLES)])

    @functools.partial(jax.jit, static_argnums=0)
    def call(method: str, weights: dict, features: jax.Array, offsets: jax.Array) -> Any:
        return density.apply({"params": unflatten_dict(weights, "/")}, features, offsets, method=method)

    for method in ("log_density", "loss"):
        _check_method(method, functools.partial(call, method), weights, features[:5], jnp.tile(offsets[:5], (1, 2, 1)))

    # Each person's nth offset is the true target of the nth role.
    is_target = jnp.broadcast_to(jnp.eye(ROLES, dtype=bool), (PERSONS, ROLES, ROLES))
    weights = _train(lambda weights: target_loss(call("loss", weights, features, offsets), is_target), weights)
    features, offsets, means = _known_distribution(rng, uses_features)
    learned, best = (
        call("log_density", weights, features, offsets)[is_target].mean(),
        norm.logpdf(offsets, means, SCALE).sum(-1).mean(),
    )
    assert learned > best - 1, (
        f"it does not learn a known distribution: its log-likelihood is {learned:.2f}, against {best:.2f}"
    )

    # Importance sampling from a wider Gaussian about the true mean.
    noise = rng.normal(0, 2 * SCALE, (1, 50_000, 4)).astype(np.float32)
    log_density = call("log_density", weights, features[:1], means[:1, :1] + noise)[0, :, 0]
    mass = jnp.exp(log_density - norm.logpdf(noise[0], scale=2 * SCALE).sum(-1)).mean()
    assert 0.7 < mass < 1.2, f"log_density must integrate to 1, and integrates to about {mass:.2f}"


def _known_distribution(rng: np.random.Generator, uses_features: bool) -> tuple[jax.Array, ...]:
    """Features, and for each role an offset about a mean that is linear in them."""
    fixed = np.random.default_rng(1)
    features = rng.normal(size=(PERSONS, DIM))
    slopes = fixed.normal(0, 0.25 * uses_features, (DIM, ROLES, 4))
    means = np.tensordot(features, slopes, 1) + fixed.normal(size=(ROLES, 4))
    return tuple(jnp.asarray(x, jnp.float32) for x in (features, rng.normal(means, SCALE), means))


def _check_method(name: str, call: Any, weights: dict, features: jax.Array, offsets: jax.Array) -> None:
    try:
        values = call(weights, features, offsets)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise AssertionError(f"{name} does not work under jit: {error}") from error
    shape = (*offsets.shape[:2], ROLES)
    assert values.shape == shape, f"{name} must give (persons, boxes, roles), here {shape}, and gives {values.shape}"

    spoilt = call(weights, features.at[3:].set(9), offsets.at[3:].set(7).at[:, 4:].set(-7))
    assert np.allclose(spoilt[:3, :4], values[:3, :4], 1e-4, 1e-4), (
        f"{name} mixes persons or boxes, so spare slots would change it"
    )

    # A spare slot may hold anything from zeros to a box far from a person without area.
    for scale in (0.0, 1.0, 1e5):
        inputs = (features * min(scale, 3), offsets * jnp.array([scale, scale, min(scale, 5), min(scale, 5)]))
        total, gradients = jax.value_and_grad(lambda *given: call(*given).sum(), (0, 1))(weights, *inputs)
        finite = all(np.isfinite(leaf).all() for leaf in jax.tree.leaves((total, gradients)))
        assert finite, f"{name} or its gradient is not finite for offsets of about {scale:g}"


def _train(loss: Any, weights: dict) -> dict:
    optimizer = optax.adam(optax.cosine_decay_schedule(0.02, 400))

    def step(state: tuple, _: None) -> tuple[tuple, None]:
        weights, moments = state
        gradient = {path: g * ("fixed_" not in path) for path, g in jax.grad(loss)(weights).items()}
        updates, moments = optimizer.update(gradient, moments)
        return (optax.apply_updates(weights, updates), moments), None

    return jax.lax.scan(step, (weights, optimizer.init(weights)), length=400)[0][0]
