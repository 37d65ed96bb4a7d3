import json
import os
import subprocess
import sys

import jax
import pytest
from fixtures.seeded_weights import seeded_weights
from helpers import FIXTURES, SHARED, tiny
from safetensors.numpy import save_file

from hoi_jax.data.scenes import write_scenes
from hoi_jax.training.train import train

# Four devices, so that every test goes through the sharded code.
jax.config.update("jax_num_cpu_devices", 4)
os.environ["JAX_PLATFORMS"] = "cpu"
# The tiny models spend their time compiling, not running.
jax.config.update("jax_disable_most_optimizations", True)
jax.config.update("jax_platforms", "cpu")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    os.environ["HOI_JAX_CACHE"] = str((base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache")


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    root = tmp_path_factory.mktemp("scenes")
    write_scenes(root, {"train": 24, "val": 6})
    return root


@pytest.fixture(scope="session")
def run(scenes, tmp_path_factory):
    """A tiny model after two steps. It finds boxes, though not the right ones."""
    out = tmp_path_factory.mktemp("run")
    train(tiny(scenes), out)
    return out


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "expected").is_dir():
        pytest.skip(f"the real sample is not in {SHARED}; set HOI_JAX_SHARED")
    return SHARED


@pytest.fixture(scope="session")
def hub():
    """Downloads a model, or skips the test."""
    from hoi_jax.errors import UserError
    from hoi_jax.weights.files import locate

    def fetch(name):
        try:
            return locate(name)
        except UserError as error:
            pytest.skip(str(error))

    return fetch


@pytest.fixture(scope="session")
def detector(shared, hub, tmp_path_factory):
    hub("facebook/detr-resnet-50")
    file = tmp_path_factory.mktemp("detector") / "detector.safetensors"
    subprocess.run([sys.executable, shared / "tools/make_detector.py", file], check=True)
    return file


@pytest.fixture(scope="session")
def detr(tmp_path_factory):
    """A small DETR with seeded weights, which calls everything a person."""
    weights = seeded_weights(json.loads((FIXTURES / "peer_outputs.json").read_text())["detr"]["shapes"])
    weights["class_labels_classifier.bias"][1] = 30
    save_file(weights, file := tmp_path_factory.mktemp("detr") / "model.safetensors")
    return file
