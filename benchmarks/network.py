"""Inference and a training step beside PyTorch, on whichever device is there, with the inputs already on it.

python benchmarks/network.py DETECTOR.safetensors [inference|training|vcoco_plus]
"""

import functools
import gc
import os
import sys
from collections.abc import Callable

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs the GPU too.

import jax
import peer
from common import examples, median_seconds, sample
from device import MESH, ON_CPU, training_step

from hoi_jax.config import Config
from hoi_jax.config_files import load_config
from hoi_jax.devices import cache_compilations, replicate, shard
from hoi_jax.inference.batching import map_over_photos, stack
from hoi_jax.modeling.layers import for_inference
from hoi_jax.modeling.model import apply
from hoi_jax.structures import Example
from hoi_jax.training.optimizer import split_frozen
from hoi_jax.weights.initial import initialise

RPN_FROZEN = [
    "train.freeze=[detector/backbone/stem, detector/backbone/res2, detector/rpn]",
    "train.loss_weights={rpn_objectness: 0, rpn_box: 0}",
]


def inference(config: Config, batch: list[Example]) -> Callable[[], object]:
    model, weights, _ = initialise(config, sample("sample_all_actions").vocabulary)
    mapped = map_over_photos(functools.partial(apply, model), MESH)
    given = replicate(for_inference(weights, model.dtype), MESH), shard(stack(batch).input, MESH)
    return lambda: jax.block_until_ready(mapped(*given))


def training(config: Config, batch: list[Example]) -> Callable[[], object]:
    model, weights, _ = initialise(config, sample().vocabulary)
    step, memory = training_step(model, weights, config, batch)
    size = sum(value.nbytes for value in split_frozen(weights, config.train)[0].values())
    print(f"  step memory {memory / 1e9:.1f} GB, gradient {size / 1e6:.0f} MB")
    return step


def compare(config: Config, ours: Callable, theirs: Callable) -> None:
    size = config.train.batch_size
    batch = examples(config, size)
    contenders = ours(config, batch), *(theirs(config, batch, mode) for mode in peer.MODES)
    seconds = median_seconds(*contenders, repeats=(7 if ours is training else 15) if ON_CPU else 20)
    for who, took in zip(("hoi-jax", *(f"PyTorch {mode}" for mode in peer.MODES)), seconds, strict=True):
        print(f"  {who:17}{1000 * took:9.1f} ms{size / took:8.1f} images/s{took / seconds[0]:7.2f} × our time")


def main(detector: str, only: str = "") -> None:
    if (peer.DEVICE == "cpu") != ON_CPU:
        raise SystemExit(f"jax runs on {jax.default_backend()} and PyTorch on {peer.DEVICE}")
    cache_compilations()
    print(jax.devices()[0].device_kind, f"jax {jax.__version__}, torch {peer.torch.__version__}")
    init, many = f"model.init={detector}", () if ON_CPU else (16,)
    cases = [
        ("inference", "vcoco", [init], (1, *many), inference, peer.inference),
        ("training", "vcoco", [init], (2, *many), training, peer.training),
        ("training, our RPN frozen", "vcoco", [init, *RPN_FROZEN], many, training, peer.training),
        ("vcoco_plus, against DETR alone", "vcoco_plus", [], many or (1,), inference, peer.detr),
    ]
    for title, name, overrides, sizes, ours, theirs in cases:
        for size in sizes if title.startswith(only) else ():
            print(f"{title}, batch {size}", flush=True)
            compare(load_config(name, [*overrides, f"train.batch_size={size}"]), ours, theirs)
            gc.collect()
            peer.torch.cuda.empty_cache()


if __name__ == "__main__":
    main(*sys.argv[1:])
