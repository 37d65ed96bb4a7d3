"""What the commands that need a model do. `cli.py` parses their arguments."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

import msgspec

from hoi_jax.config_files import load_config, override
from hoi_jax.console import note, progress_bar
from hoi_jax.data.dataset import Dataset
from hoi_jax.devices import cache_compilations, join_cluster
from hoi_jax.drawing.canvas import to_jpeg
from hoi_jax.drawing.triplets import Drawings
from hoi_jax.errors import UserError
from hoi_jax.evaluation.detections import Detections
from hoi_jax.evaluation.scores import Scores, print_scores
from hoi_jax.inference.inputs import count_pictures, list_inputs, pictures
from hoi_jax.inference.predictor import Predictor
from hoi_jax.prediction import Prediction
from hoi_jax.runs import Run

DEMO_SCENES = {"train": 2000, "val": 300}


def demo(out: Path, overrides: Sequence[str]) -> None:
    from hoi_jax.data.scenes import write_scenes
    from hoi_jax.runs import open_run
    from hoi_jax.training.train import train

    scenes, run = out / "scenes", out / "run"
    config = override(load_config("demo", overrides), [f"data.root={msgspec.json.encode(str(scenes)).decode()}"])
    if not (scenes / "val.json").exists():
        note(f"Generating {sum(DEMO_SCENES.values())} scenes in {scenes}")
        write_scenes(scenes, DEMO_SCENES)
    note("Training the whole model from scratch")
    if scores := train(config, run):
        print_scores(scores)
    unseen = sorted((scenes / "images").glob("scene_1_*"))[:8]
    predict(Predictor(open_run(run, trust_code=True)), unseen, None, out / "pictures", None, table=False)
    note(f"Pictures of unseen scenes are in {out / 'pictures'}, and the model is in {run}")


def evaluate(
    model: str | None, data: str, split: str | None, overrides: Sequence[str], true_boxes: bool, trust_code: bool
) -> tuple[Dataset, Detections, Scores]:
    from hoi_jax.inference.evaluator import Evaluator, with_room_for, with_true_boxes
    from hoi_jax.runs import open_run
    from hoi_jax.training.splits import load_checked

    join_cluster()
    cache_compilations()
    run: Run = open_run(model, overrides, trust_code)
    dataset = load_checked(data, split, run.config)
    if true_boxes:
        run, dataset = with_room_for(run, dataset), with_true_boxes(dataset)
    (scores,), detections = Evaluator(run).score(run.weights, dataset, [run.inference])
    return dataset, detections, scores


def predict(
    predictor: Predictor,
    paths: Sequence[Path],
    json: Path | None,
    draw: Path | None,
    min_score: float | None,
    table: bool = True,
) -> int:
    """Returns the number of inputs that could not be read."""
    inputs, failures = list_inputs(paths), 0
    if json and json.exists() and any(os.path.exists(str(path)) and json.samefile(str(path)) for path in inputs):
        raise UserError(f"--json {json}: this is one of the inputs")
    with contextlib.ExitStack() as stack:
        bar = stack.enter_context(progress_bar())
        drawings = stack.enter_context(contextlib.closing(Drawings(draw, inputs))) if draw else None
        if json:
            json.parent.mkdir(parents=True, exist_ok=True)
        lines = stack.enter_context(json.open("wb")) if json else None
        outcomes = predictor.stream(inputs, min_score)
        for picture, prediction, problem in bar.track(outcomes, count_pictures(inputs), description="Predicting"):
            if prediction is None:
                note(f"error: {picture.name}: {problem}")
                failures += 1
                continue
            if table:
                print(_as_table(prediction))
            if lines:
                lines.write(msgspec.json.encode(prediction) + b"\n")
            if drawings:
                drawings.add(picture, prediction.interactions)
    return failures


def _as_table(prediction: Prediction) -> str:
    """Laid out by hand, since a rich table for each photo would be slower than a GPU."""

    def corners(box: Sequence[float]) -> str:
        return " ".join(f"{value:4.0f}" for value in box)

    title = prediction.file if prediction.frame is None else f"{prediction.file}, frame {prediction.frame}"
    if not prediction.interactions:
        return f"{title}: no interactions"
    rows = [("score", "person", "verb", "object", "")]
    for found in prediction.interactions:
        target = (
            (found.object.label, corners(found.object.box))
            if found.object
            else ("(not visible)" if found.role else "", "")
        )
        rows.append((f"{found.score:.2f}", corners(found.human.box), f"{found.verb} {found.role or ''}", *target))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n  ".join([title, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)])


def draw_heat_maps(predictor: Predictor, photo: Path, verb: str | None, count: int, out: Path) -> None:
    from hoi_jax.data.photos import BadPhoto
    from hoi_jax.drawing.heat_map import heat_maps

    try:
        image = next(pictures([photo])).load()
    except BadPhoto as error:
        raise UserError(f"{photo}: {error}") from None
    drawings, drawn = Drawings(out, [photo]), list(heat_maps(predictor, image, verb, count))
    for found, picture in drawn:
        (path := drawings.new_path(f"{photo.stem}-density{photo.suffix}", ".jpg")).write_bytes(to_jpeg(picture))
        print(f"{path}: {found.verb} {found.role}, {found.score:.2f}")
    if not drawn:
        note(f"{photo}: no person with a possible target was found")
