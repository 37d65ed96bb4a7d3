"""PyTorch's parameter names and layouts, translated into ours."""

import re
from typing import Literal, NamedTuple

import numpy as np

from hoi_jax.errors import UserError, some
from hoi_jax.structures import Weights
from hoi_jax.vocabulary import COCO_SLOTS
from hoi_jax.weights.files import read_checkpoint

Kind = Literal["resnet", "fpn", "detr"]


class Converted(NamedTuple):
    """A detector's weights, or some of them, by their paths in the model."""

    kind: Kind
    weights: Weights
    classes: tuple[str, ...] | None


# Each rule renames a PyTorch module. A convolution and its batch norm get the same name.
_RESNET = {
    r"(?:conv|bn)1": "stem",
    r"layer(\d)\.(\d+)\.(?:conv|bn)(\d)": r"stage\1/block\2/conv\3",
    r"layer(\d)\.(\d+)\.downsample\.[01]": r"stage\1/block\2/shortcut",
}
_FASTER_RCNN = {
    r"backbone\.fpn\.inner_blocks\.(\d)(?:\.0)?": r"fpn/lateral\1",
    r"backbone\.fpn\.layer_blocks\.(\d)(?:\.0)?": r"fpn/output\1",
    r"rpn\.head\.conv(?:\.0\.0)?": "rpn",
    r"rpn\.head\.cls_logits": "rpn/objectness",
    r"rpn\.head\.bbox_pred": "rpn/offsets",
    r"roi_heads\.box_head\.fc6": "box_head/trunk/fc1",
    r"roi_heads\.box_head\.fc7": "box_head/trunk/fc2",
    r"roi_heads\.box_predictor\.cls_score": "box_head/classes",
    r"roi_heads\.box_predictor\.bbox_pred": "box_head/offsets",
}
_TRANSFORMER_LAYER = {
    **{
        rf"{theirs}\.{projection}_proj": f"{ours}/{name}"
        for theirs, ours in (("self_attn", "own"), ("encoder_attn", "cross"))
        for projection, name in (("q", "query"), ("k", "key"), ("v", "value"), ("(?:out|o)", "out"))
    },
    "self_attn_layer_norm": "own_norm",
    "encoder_attn_layer_norm": "cross_norm",
    "final_layer_norm": "mlp_norm",
    r"(?:mlp\.)?fc(\d)": r"mlp/fc\2",
}
_DETR = {
    r"model\.input_projection": "projection",
    r"model\.query_position_embeddings": "decoder",
    r"model\.decoder\.layernorm": "decoder/norm",
    "class_labels_classifier": "decoder/classes",
    r"bbox_predictor\.layers\.(\d)": r"decoder/box\1",
    **{
        rf"model\.encoder\.layers\.(\d+)\.{theirs}": rf"encoder_\1/{ours}"
        for theirs, ours in _TRANSFORMER_LAYER.items()
    },
    **{
        rf"model\.decoder\.layers\.(\d+)\.{theirs}": rf"decoder/layer\1/{ours}"
        for theirs, ours in _TRANSFORMER_LAYER.items()
    },
}
_BACKBONE_PREFIX = r"(?:backbone\.body\.|model\.backbone\.(?:conv_encoder\.)?model\.)?"
_RULES = [
    (re.compile(theirs), ours)
    for theirs, ours in (
        {_BACKBONE_PREFIX + k: f"backbone/{v}" for k, v in _RESNET.items()} | _FASTER_RCNN | _DETR
    ).items()
]


def read_published(source: str, norm_epsilon: float | None = None) -> Converted:
    return convert(read_checkpoint(source), source, norm_epsilon)


def convert(state: dict[str, np.ndarray], source: str, norm_epsilon: float | None = None) -> Converted:
    """Recognise a checkpoint by its names. Any weight that has no place here is an error."""
    if norm_epsilon is None:
        # torchvision's published COCO_V1 file, the one with the older names, was trained without an epsilon.
        norm_epsilon = 0.0 if "rpn.head.conv.weight" in state else 1e-5
    modules: dict[str, dict[str, np.ndarray]] = {}
    for name, value in state.items():
        module, _, field = name.rpartition(".")
        if field != "num_batches_tracked" and module != "fc":  # `fc` is ImageNet's classifier.
            modules.setdefault(module, {})[field] = value.astype(np.float32, copy=False)
    weights: Weights = {}
    unmatched = []
    for module, fields in modules.items():
        path = next((found.expand(ours) for theirs, ours in _RULES if (found := theirs.fullmatch(module))), None)
        if path is None or set(fields) not in ({"weight"}, {"weight", "bias"}, _BATCH_NORM):
            unmatched += [f"{module}.{field}" for field in fields]
            continue
        path = re.sub(r"stage(\d)", lambda stage: f"res{int(stage[1]) + 1}", path)
        for name, value in _convert_module(path, fields, norm_epsilon).items():
            weights[f"detector/{path}/{name}"] = value
    if unmatched or not weights:
        raise UserError(
            f"{source}: not a timm ResNet, a torchvision Faster R-CNN or a DETR; unmatched weights: {some(unmatched)}"
        )
    if (bias := weights.get("detector/box_head/classes/bias")) is not None:
        return Converted("fpn", weights, _classes(bias, COCO_SLOTS))
    if (bias := weights.get("detector/decoder/classes/bias")) is not None:
        return Converted("detr", weights, _classes(bias, (*COCO_SLOTS, "")))
    return Converted("resnet", weights, None)


_BATCH_NORM = {"weight", "bias", "running_mean", "running_var"}


def _classes(bias: np.ndarray, coco: tuple[str, ...]) -> tuple[str, ...] | None:
    """A checkpoint does not name its classes, so only COCO's layout can be recognised."""
    return coco if len(bias) == len(coco) else None


def _convert_module(path: str, fields: dict[str, np.ndarray], epsilon: float) -> Weights:
    weight = fields["weight"]
    if "running_var" in fields:
        scale = weight / np.sqrt(fields["running_var"] + np.float32(epsilon))
        return {"fixed_scale": scale, "fixed_bias": fields["bias"] - fields["running_mean"] * scale}
    if path == "decoder":
        return {"queries": weight}
    bias = {"bias": fields["bias"]} if "bias" in fields else {}
    if weight.ndim == 1:
        return {"scale": weight, **bias}
    if path == "box_head/trunk/fc1" and weight.shape[1] % 49 == 0:  # Its input is channels-first there.
        weight = weight.reshape(len(weight), -1, 49).swapaxes(1, 2).reshape(weight.shape)
    if path.startswith("rpn/"):
        weight = weight.reshape(weight.shape[:2])
    return {"kernel": weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight.T, **bias}
