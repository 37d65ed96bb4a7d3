"""What the author of a density head imports."""

from hoi_jax.modeling.densities import Density, Features, Offsets, PerRole, per_role
from hoi_jax.research.contract import check_density

__all__ = ["Density", "Features", "Offsets", "PerRole", "check_density", "per_role"]
