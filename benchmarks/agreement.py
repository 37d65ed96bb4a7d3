"""How closely bfloat16 follows float32, and how closely the detector's losses follow torchvision's.

python benchmarks/agreement.py DETECTOR.safetensors [PHOTOS]
"""

import sys

import jax
import numpy as np
import peer
from common import examples, sample

from hoi_jax.config_files import load_config
from hoi_jax.devices import cache_compilations
from hoi_jax.inference.evaluator import Evaluator
from hoi_jax.modeling.model import apply
from hoi_jax.ops.boxes import pairwise_iou
from hoi_jax.runs import open_run
from hoi_jax.structures import take
from hoi_jax.training.objective import photo_losses

SIZE = ("images.short_side=512", "images.long_side=853")
THEIRS = {
    "rpn_objectness": "loss_objectness",
    "rpn_box": "loss_rpn_box_reg",
    "classification": "loss_classifier",
    "box": "loss_box_reg",
}


def bfloat16(title: str, model: str | None, count: int, *settings: str) -> None:
    photos, found = sample().photos[:count], []
    for dtype, precision in (("float32", "highest"), ("bfloat16", None)):
        jax.config.update("jax_default_matmul_precision", precision)  # A GPU's default for float32 is TF32.
        run = open_run(model, [*settings, f"model.dtype={dtype}"])
        found.append([terms.detections for terms in Evaluator(run).terms(run.weights, photos)])
    placed, same = [], []
    for exact, rough in zip(*found, strict=True):
        exact = take(exact, exact.valid & (exact.scores > 0.5))
        close = (pairwise_iou(exact.boxes, rough.boxes) >= 0.9) & rough.valid & (exact.labels[:, None] == rough.labels)
        placed += close.any(1).tolist()
        same += (close & (np.abs(exact.scores[:, None] - rough.scores) <= 0.03)).any(1).tolist()
    print(f"{title}: of float32's {len(same)} boxes above 0.5 in {len(photos)} photos, bfloat16 finds")
    print(f"  {100 * np.mean(placed):.1f}% at IoU 0.9, and {100 * np.mean(same):.1f}% with a score within 0.03 too")


def losses(detector: str, count: int = 24) -> None:
    config = load_config("coco_detector", [*SIZE, f"model.init={detector}", "train.sampling.boxes=64"])
    run, theirs = open_run(detector, ["model.dtype=float32"]), peer.faster_rcnn(config).train()
    ours = jax.jit(lambda weights, *given: apply(run.model, weights, *given, config.train, method=photo_losses))
    weights, rows = jax.device_put(run.weights), []
    peer.torch.manual_seed(0)
    for seed, example in enumerate(examples(config, count)):
        with peer.torch.no_grad():
            other = theirs(*peer.inputs([example]))
        own = ours(weights, example, jax.random.key(seed))
        rows.append([(float(own[name]), float(other[their_name])) for name, their_name in THEIRS.items()])
    print(f"Mean losses on {count} photos: ours, torchvision's, and the standard error of their difference")
    for name, (own, other) in zip(THEIRS, np.transpose(rows, (1, 2, 0)), strict=True):
        print(f"  {name:16}{own.mean():8.4f}{other.mean():8.4f}{np.std(own - other, ddof=1) / count**0.5:8.4f}")


if __name__ == "__main__":
    cache_compilations()
    losses(sys.argv[1])
    count = int(sys.argv[2]) if sys.argv[2:] else 180
    bfloat16("Faster R-CNN", sys.argv[1], count, *SIZE)
    bfloat16("The bundled DETR", None, count)
