"""InteractNet in JAX: find <human, verb, object> triplets in photos."""

from os import PathLike
from typing import TYPE_CHECKING

from hoi_jax.errors import UserError

if TYPE_CHECKING:
    from hoi_jax.inference.predictor import Predictor

__all__ = ["UserError", "load"]


def load(run: str | PathLike[str] | None = None, *overrides: str, trust_code: bool = False) -> "Predictor":
    """Open a run folder, or the bundled model, with optional `key=value` overrides of its config.

    A run that was trained with a density head from a user's file opens only with `trust_code`.
    """
    # Imported here so that the evaluators and `--help` do without jax.
    from hoi_jax.inference.predictor import Predictor
    from hoi_jax.runs import open_run

    return Predictor(open_run(run, overrides, trust_code))
