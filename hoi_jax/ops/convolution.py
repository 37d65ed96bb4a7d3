"""Convolution with PyTorch's symmetric padding, in the input's type."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

Maps = Float[Array, "*boxes rows columns channels"]
Kernel = Float[Array, "size size inputs outputs"]
_Batch = Float[Array, "n rows columns channels"]


def convolve(x: Maps, kernel: Kernel, stride: int = 1) -> Maps:
    kernel = kernel.astype(x.dtype)
    if len(kernel) == 1:  # As a matrix product its gradient is several times faster on the CPU.
        return x[..., ::stride, ::stride, :] @ kernel[0, 0]
    convolution = _with_products_for_gradient if jax.default_backend() == "cpu" else _convolution
    y = convolution(x.reshape(-1, *x.shape[-3:]), kernel, stride)
    return y.reshape(*x.shape[:-3], *y.shape[1:])


def _convolution(x: _Batch, kernel: Kernel, stride: int) -> _Batch:
    padding = [(len(kernel) // 2,) * 2] * 2
    return jax.lax.conv_general_dilated(x, kernel, (stride,) * 2, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def _forward(x: _Batch, kernel: Kernel, stride: int) -> tuple[_Batch, tuple[_Batch, Kernel]]:
    return _convolution(x, kernel, stride), (x, kernel)


def _backward(stride: int, inputs: tuple[_Batch, Kernel], gradient: _Batch) -> tuple[_Batch, Kernel]:
    """The kernel's gradient as a matrix product for each tap. XLA's own is up to seven times slower on a CPU."""
    x, kernel = inputs
    margin = (len(kernel) // 2,) * 2
    padded = jnp.pad(x, ((0, 0), margin, margin, (0, 0)))

    def of_tap(tap: Array) -> Float[Array, "inputs outputs"]:
        window = jax.lax.dynamic_slice(padded, (0, *jnp.divmod(tap, len(kernel)), 0), x.shape)
        return jnp.einsum("nyxi,nyxo->io", window[:, ::stride, ::stride], gradient)

    (of_x,) = jax.linear_transpose(functools.partial(_convolution, kernel=kernel, stride=stride), x)(gradient)
    return of_x, jax.lax.map(of_tap, jnp.arange(len(kernel) ** 2)).reshape(kernel.shape)


_with_products_for_gradient = jax.custom_vjp(_convolution, nondiff_argnums=(2,))
_with_products_for_gradient.defvjp(_forward, _backward)
