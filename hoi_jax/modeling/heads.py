"""Finding the head that a config names, in the package or in a user's file."""

import dataclasses
import functools
import sys
import types
import typing
from typing import Any

import msgspec

from hoi_jax.config import HeadConfig
from hoi_jax.errors import UserError, choices
from hoi_jax.files import digest
from hoi_jax.modeling.densities import Clusters, Density, Gaussian, Mixture
from hoi_jax.modeling.interactions import ConcatenatingMLP, InteractionHead, SummedLogits
from hoi_jax.modeling.more_densities import Flow, StudentT
from hoi_jax.modeling.pair_attention import PairAttention

DENSITIES = {"gaussian": Gaussian, "mixture": Mixture, "clusters": Clusters, "student_t": StudentT, "flow": Flow}
INTERACTIONS = {"none": InteractionHead, "sum": SummedLogits, "mlp": ConcatenatingMLP, "attention": PairAttention}
_NOT_OPTIONS = {"roles", "vocabulary", "trunk", "name", "parent"}


def density_file(config: HeadConfig) -> str | None:
    """The file of a head that is named as `FILE.py:Class`."""
    return config.name.rpartition(":")[0] or None


def make_density(config: HeadConfig, roles: int, code: str | None = None) -> Density:
    """`code` is the text of the user's file, which this runs."""
    file = density_file(config)
    if file is None or code is None:
        return _make("model.density", config.name, DENSITIES, config.options, roles=roles)
    heads = {
        name: value
        for name, value in vars(_run_module(code, file)).items()
        if isinstance(value, type) and issubclass(value, Density) and value is not Density
    }
    return _make(f"model.density ({file})", config.name.rpartition(":")[2], heads, config.options, roles=roles)


def make_interaction(config: HeadConfig, **fields: Any) -> InteractionHead:
    return _make("model.interaction", config.name, INTERACTIONS, config.options, **fields)


@functools.cache
def _run_module(code: str, file: str) -> types.ModuleType:
    module = types.ModuleType(f"hoi_jax_density_{digest(code.encode())}")
    sys.modules[module.__name__] = module  # Dataclasses look their module up there.
    exec(compile(code, file, "exec"), vars(module))
    return module


def _make(key: str, name: str, known: dict[str, Any], options: dict[str, Any], **fields: Any) -> Any:
    if name not in known:
        raise UserError(f"{key}: there is no head called {name!r}; {choices(name, known)}")
    head = known[name]
    kinds = {field.name: field.type for field in dataclasses.fields(head) if field.name not in _NOT_OPTIONS}
    for option, value in options.items():
        if option not in kinds:
            raise UserError(f"{key}: {name} has no option {option!r}; {choices(option, kinds)}")
        try:
            kind = typing.Any if isinstance(kinds[option], str) else kinds[option]
            fields[option] = msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            raise UserError(f"{key}: option {option!r}: {error}") from None
    return head(**fields, parent=None)
