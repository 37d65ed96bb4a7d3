"""Flax modules. Each is a function of one photo; `jax.vmap` makes the batch."""
