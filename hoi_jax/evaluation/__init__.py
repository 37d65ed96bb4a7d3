"""The V-COCO, HICO-DET and COCO evaluators, on NumPy arrays. Nothing here imports jax."""

from hoi_jax.data.formats import load_dataset
from hoi_jax.evaluation.detections import Detections
from hoi_jax.evaluation.results import read_results, write_results
from hoi_jax.evaluation.scores import score

__all__ = ["Detections", "load_dataset", "read_results", "score", "write_results"]
