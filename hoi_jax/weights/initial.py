"""The weights that a run starts from: all that fits of `model.init`, and new values for the rest."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import jax
import numpy as np
from flax.traverse_util import flatten_dict

from hoi_jax.config import Config, ModelConfig
from hoi_jax.console import note
from hoi_jax.errors import UserError, some
from hoi_jax.modeling.model import InteractNet
from hoi_jax.runs import Origin, is_run, read_record, read_weights, weights_digest
from hoi_jax.structures import Pixels, Weights
from hoi_jax.vocabulary import Role, Vocabulary, positions
from hoi_jax.weights.convert import read_published

_CLASS_LAYERS = ("box_head/classes", "box_head/offsets")


class Source(NamedTuple):
    """`classes` is None where the detector's classes are unknown or there is no detector."""

    weights: Weights
    classes: tuple[str, ...] | None = None
    backbone_only: bool = False
    vocabulary: Vocabulary | None = None
    origin: Origin = Origin()


def read_source(config: ModelConfig) -> Source:
    name = config.init
    if name is None:
        return Source({})
    if is_run(name):
        record = read_record(name)
        if record.config.model.frozen_copy not in (None, config.frozen_copy):
            raise UserError(
                f"{name}: it has model.frozen_copy={record.config.model.frozen_copy}, so this config needs the same"
            )
        weights = read_weights(name, record)
        origin = Origin(name, weights_digest(weights), record.trained_on, record.origin.unknown_photos)
        return Source(weights, record.classes, False, record.vocabulary, origin)
    kind, weights, classes = read_published(name, config.detector.norm_epsilon)
    if kind not in ("resnet", config.detector.kind):
        raise UserError(f"{name}: these weights need model.detector.kind={kind}, not {config.detector.kind}")
    return Source(weights, classes, kind == "resnet", None, Origin(name, weights_digest(weights), (), kind != "resnet"))


def initialise(
    config: Config, vocabulary: Vocabulary, density_code: str | None = None, fitted: Weights | None = None
) -> tuple[InteractNet, Weights, Origin]:
    """`fitted` is what the density head made of the training offsets."""
    source = read_source(config.model)
    known = source.classes or ("",)
    added = tuple(
        name for name, place in zip(vocabulary.objects, positions(vocabulary.objects, known), strict=True) if place < 0
    )
    fixed = config.model.detector.kind == "detr" or config.model.frozen_copy == "detections"
    if added and source.weights and not source.backbone_only and (fixed or "detector" in config.train.freeze):
        raise UserError(f"{config.model.init}: this detector is not being trained and does not know {some(added)}")
    classes = (*known, *added) if source.classes or config.model.detector.kind != "detr" else (*added, "")
    model = InteractNet(config.model, vocabulary, classes, density_code)
    shapes = weight_shapes(model)
    kept = _inherit(model, shapes, source)
    weights = random_weights(model, [path for path in shapes if path not in kept], config.seed) | kept
    for name, value in (fitted or {}).items():
        if shapes.get(path := f"human/density/{name}") != np.shape(value):
            raise UserError(
                f"model.density: `fit` gives {name!r} of {np.shape(value)}, and the head has no such parameter"
            )
        if path not in kept or "fixed_" in name:  # What was trained is kept.
            weights[path] = np.asarray(value, np.float32)
    if source.classes and added:
        for path in weights.keys() - kept.keys():
            if _is_class_layer(path):  # The classes that the detector knew keep their columns.
                weights[path][..., : source.weights[path].shape[-1]] = source.weights[path]
        note(f"model.init: the detector keeps its classes and gets new outputs for {some(added, 20)}")
    frozen = tuple(
        f"{part}/" for part in (*config.train.freeze, "frozen_copy") if part.startswith(("detector", "frozen"))
    )
    if random := [path for path in shapes if path.startswith(frozen) and path not in kept]:
        raise UserError(
            f"{_modules(random, 2)} would be frozen at random weights; set model.init to weights that have them, "
            "or change train.freeze"
        )
    return model, {path: weights[path] for path in shapes}, source.origin


def weight_shapes(model: InteractNet) -> dict[str, tuple[int, ...]]:
    return {path: value.shape for path, value in jax.eval_shape(lambda: _init(model, jax.random.key(0))).items()}


def _init(model: InteractNet, key: jax.Array) -> Weights:
    pixels = Pixels(np.zeros((64, 64, 3), np.uint8), np.full(2, 64, np.float32))
    return flatten_dict(model.init(key, jax.tree.map(jax.numpy.asarray, pixels))["params"], sep="/")


def random_weights(model: InteractNet, paths: list[str], seed: int) -> Weights:
    def only_those(key: jax.Array) -> Weights:
        weights = _init(model, key)
        return {path: weights[path] for path in paths}

    # Threefry is slow to compile once for each layer.
    return jax.tree.map(np.array, jax.jit(only_those)(jax.random.key(seed, impl="rbg"))) if paths else {}


def _inherit(model: InteractNet, shapes: dict[str, tuple[int, ...]], source: Source) -> Weights:
    """The source's weights under the paths that they fill. In the detector, any misfit is an error."""
    if not source.weights:
        return {}
    stale = (
        _vocabulary_weights(model, shapes)
        if source.vocabulary and _differs(source.vocabulary, model.vocabulary)
        else set()
    )
    kept, used, replaced = {}, set(), []
    for path, shape in shapes.items():
        name = next((name for name in _source_paths(path) if name in source.weights), None)
        used.add(name)
        if name and source.weights[name].shape == shape and path not in stale:
            kept[path] = source.weights[name]
        elif not path.startswith(("detector/", "frozen_copy/")):
            replaced += [path] if name else []
        elif name and not _is_class_layer(path):
            raise UserError(
                f"{model.config.init}: {path} is {source.weights[name].shape} there and {shape} in this config"
            )
        elif not name and (path.startswith("detector/backbone") or not source.backbone_only):
            raise UserError(f"{model.config.init}: it has no weights for {path}; check model.detector")
        elif name and not source.classes:
            replaced.append(path)
    if unused := [name for name in source.weights if name.startswith("detector/") and name not in used]:
        raise UserError(f"{model.config.init}: this config has no place for {some(unused, 3)}; check model.detector")
    if replaced:
        note(f"model.init: kept {len(kept)} of {len(shapes)} weights, and replaced {_modules(replaced, 9)}")
    return kept


def _source_paths(path: str) -> list[str]:
    """Where a weight may come from, by preference."""
    if "/res5/" in path and "/trunk/" in path:  # Each branch of a C4 model starts from the detector's res5.
        block = path.partition("/trunk/")[2]
        return [path, f"detector/box_head/trunk/{block}", f"detector/backbone/{block}"]
    return [path, path.replace("frozen_copy/", "detector/")]


def _is_class_layer(path: str) -> bool:
    return any(layer in path for layer in _CLASS_LAYERS)


def _differs(old: Vocabulary, new: Vocabulary) -> bool:
    return (old.objects, old.verbs, old.role_titles) != (new.objects, new.verbs, new.role_titles)


def _vocabulary_weights(model: InteractNet, shapes: dict[str, tuple[int, ...]]) -> set[str]:
    """The weights with a row or column per name, whatever the head: those that grow with the vocabulary."""
    old = model.vocabulary
    larger = Vocabulary((*old.objects, "+"), (*old.verbs, "+"), (*old.roles, Role("+", "+")))
    grown = weight_shapes(model.clone(vocabulary=larger))
    return {path for path, shape in shapes.items() if math.prod(grown[path]) != math.prod(shape)}


def _modules(paths: Iterable[str], depth: int) -> str:
    return some(dict.fromkeys("/".join(path.split("/")[:-1][: depth + 1]) for path in paths), 12)
