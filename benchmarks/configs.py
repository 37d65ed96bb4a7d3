"""A full-size training step of each shipped config, on photos already on the device, with random weights.

python benchmarks/configs.py [CONFIG...]
"""

import sys
import time

import jax
from common import examples, median_seconds, sample
from device import ON_CPU, training_step

from hoi_jax.config_files import load_config, shipped_configs
from hoi_jax.modeling.model import InteractNet
from hoi_jax.weights.initial import random_weights, weight_shapes


def main(names: list[str]) -> None:
    vocabulary, size = sample().vocabulary, 1 if ON_CPU else 16
    print(jax.devices()[0].device_kind, f"jax {jax.__version__}, batch {size}, without the feature cache")
    for name in names or shipped_configs():
        config = load_config(name, [f"train.batch_size={size}"])
        model = InteractNet(config.model, vocabulary, ("", *vocabulary.objects))
        weights, batch = random_weights(model, list(weight_shapes(model)), 0), examples(config, size)
        start = time.perf_counter()
        step, memory = training_step(model, weights, config, batch)
        compiling, (seconds,) = time.perf_counter() - start, median_seconds(step, repeats=3 if ON_CPU else 10)
        print(f"{name:22}{1000 * seconds:9.1f} ms{memory / 1e9:6.1f} GB, compiled in {compiling:.0f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
