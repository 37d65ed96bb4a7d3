"""The paper's Figure 4 for any density head: where a person's target is expected."""

import functools
from collections.abc import Iterator
from typing import Any

import cv2
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from hoi_jax.data.photos import RGB
from hoi_jax.drawing.canvas import WHITE, Canvas
from hoi_jax.drawing.triplets import COLOURS
from hoi_jax.errors import UserError, choices
from hoi_jax.inference.predictor import Predictor
from hoi_jax.modeling.model import InteractNet, apply
from hoi_jax.ops.boxes import centres, sizes
from hoi_jax.prediction import Interaction
from hoi_jax.structures import Observation, take
from hoi_jax.vocabulary import canonical

GRID = 48
LOG_SIZES = np.arange(-3.6, 1.7, 0.4)


def centre_density(model: InteractNet, seen: Observation, person: Array, role: Array) -> Float[Array, "grid grid"]:
    """The log-density of the target's centre on a grid over the photo, summed over the target's sizes."""
    human = model.human(take(seen.regions, person[None]))
    box = human.regions.boxes[0]
    shift = ((jnp.arange(GRID)[:, None] + 0.5) / GRID * seen.size - centres(box)) / sizes(box)
    density, weights = model.human.density.unbind()

    def one_row(y: Array) -> Float[Array, " grid"]:
        offsets = jnp.stack(jnp.meshgrid(shift[:, 0], y[None], LOG_SIZES, LOG_SIZES, indexing="ij"), -1)
        values: Any = density.apply(weights, human.features, offsets.reshape(1, -1, 4), method="log_density")
        return nn.logsumexp(values[0, :, role].reshape(GRID, -1), 1)

    return jax.lax.map(one_row, shift[:, 1])


def heat_maps(
    predictor: Predictor, image: RGB, verb: str | None = None, count: int = 3
) -> Iterator[tuple[Interaction, RGB]]:
    """A picture for each of the best few triplets, of any verb or of the one named."""
    run, vocabulary = predictor.run, predictor.vocabulary
    verbs = [role.verb for role in vocabulary.roles]
    if verb and canonical(verb) not in map(canonical, verbs):
        raise UserError(f"the model has no verb {verb!r} that takes a target; {choices(verb, set(verbs))}")
    frame, pixels = predictor.prepare(image)

    def call(method: Any = None) -> jax.stages.Wrapped:
        return jax.jit(functools.partial(apply, run.model, method=method))

    seen, density = call(InteractNet.observe)(run.weights, pixels), call(centre_density)
    terms = jax.device_get(call()(run.weights, seen))
    best: dict[tuple, Interaction] = {}
    for found in predictor.interactions(terms, frame, min_score=0):
        if found.role and (not verb or canonical(found.verb) == canonical(verb)):
            best.setdefault((found.human.box, f"{found.verb} {found.role}"), found)
    boxes = frame.restore(terms.detections.boxes[terms.persons])
    for (box, role), found in list(best.items())[:count]:
        person = terms.persons[np.abs(boxes - box).sum(1).argmin()]
        yield (
            found,
            _paint(image, np.asarray(density(run.weights, seen, person, vocabulary.role_titles.index(role))), found),
        )


def _paint(image: RGB, log_density: Float[np.ndarray, "grid grid"], found: Interaction) -> RGB:
    canvas = Canvas(image)
    size = canvas.image.shape[1::-1]
    heat = cv2.resize(np.exp(log_density - log_density.max()), size, interpolation=cv2.INTER_CUBIC).clip(0, 1)
    colours = cv2.applyColorMap((255 * heat).astype(np.uint8), cv2.COLORMAP_INFERNO)[..., ::-1]
    opacity = 0.25 + 0.45 * heat[..., None]
    canvas.image = np.ascontiguousarray((1 - opacity) * canvas.image + opacity * colours, np.uint8)
    canvas.box(found.human.box, COLOURS[1])
    if found.object:
        canvas.box(found.object.box, WHITE, thin=True)
    canvas.caption(f"{found.verb} {found.role} {found.score:.2f}", found.human.box, COLOURS[1])
    return canvas.image
