"""The learning-rate schedule, the optimiser, and which weights it may change."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from hoi_jax.config import TrainConfig
from hoi_jax.errors import UserError, choices
from hoi_jax.structures import Weights


def learning_rate(config: TrainConfig, step: Any) -> Any:
    """A linear warm-up, then a tenfold drop at each fraction of `decay`, or half a cosine."""
    xp = jnp if isinstance(step, jax.Array) else np  # The log asks too, and must not wait for the device.
    warmth = xp.minimum((step + 1) / (config.warmup_steps + 1), 1)
    if config.decay == "cosine":
        decay = (1 + xp.cos(xp.pi * step / max(config.steps, 1))) / 2
    else:
        decay = 0.1 ** (step >= xp.asarray([round(share * config.steps) for share in config.decay])).sum()
    return config.learning_rate * warmth * decay


def make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
    clip = optax.clip_by_global_norm(config.clip_norm) if config.clip_norm else optax.identity()
    rate = functools.partial(learning_rate, config)
    if config.optimizer == "muon":
        muon = optax.contrib.muon(
            rate,
            weight_decay=config.weight_decay,
            adam_b1=config.momentum,
            adam_b2=0.99,
            muon_weight_dimension_numbers=_as_matrices,
            consistent_rms=0.2,  # Steps of the size of Adam's, so that its rates carry over.
        )
        return optax.chain(clip, muon)
    # Biases and norms are not decayed.
    decay = optax.add_decayed_weights(config.weight_decay, lambda weights: {k: w.ndim > 1 for k, w in weights.items()})
    if config.optimizer == "sgd":
        steps = [decay, optax.trace(config.momentum)]
    else:
        steps = [optax.scale_by_adam(config.momentum, 0.99), decay]
    return optax.chain(clip, *steps, optax.scale_by_learning_rate(rate))


def _as_matrices(weights: Weights) -> dict[str, Any]:
    """Muon takes each kernel as a matrix with a column per output, and leaves biases and norms to Adam."""
    axes = optax.contrib.MuonDimensionNumbers
    return {
        path: axes(tuple(range(w.ndim - 1)), -1) if getattr(w, "ndim", 0) > 1 else None for path, w in weights.items()
    }


def split_frozen(weights: Weights, config: TrainConfig) -> tuple[Weights, Weights]:
    """The weights to train and those to leave."""
    parts = {path.rsplit("/", depth)[0] for path in weights for depth in range(1, path.count("/") + 1)}
    for part in config.freeze:
        if part not in parts:
            coarse = [known for known in parts if known.count("/") <= part.count("/")]
            raise UserError(f"train.freeze: the model has no part {part!r}; {choices(part, coarse)}")
    prefixes = tuple(f"{part}/" for part in (*config.freeze, "frozen_copy"))
    frozen = {path: value for path, value in weights.items() if path.startswith(prefixes) or "/fixed_" in path}
    return {path: value for path, value in weights.items() if path not in frozen}, frozen
