"""The run folder: all that `eval` and `predict` need, wherever it is moved."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
from etils import epath
from safetensors.numpy import save

from hoi_jax.config import PAPER_SIGMA, Config, InferenceConfig
from hoi_jax.config_files import override
from hoi_jax.console import note
from hoi_jax.errors import UserError
from hoi_jax.files import AnyPath, read_json, read_text, write_atomically, write_json
from hoi_jax.modeling.heads import density_file
from hoi_jax.modeling.model import InteractNet
from hoi_jax.structures import Weights
from hoi_jax.vocabulary import COCO_OBJECTS, Vocabulary
from hoi_jax.weights.convert import read_published
from hoi_jax.weights.files import read_safetensors

FORMAT = 1
BUNDLED = Path(__file__).parent / "bundled"
RECORD, FROZEN, TRAINED = "run.json", "frozen.safetensors", "trained.safetensors"
DENSITY, CHECKPOINTS, METRICS, LOG = "density.py", "checkpoints", "metrics.json", "log.jsonl"
DEFAULT_MIN_SCORE = 0.1
_FREE_AFTER_TRAINING = (
    "inference.",
    "images.",
    "data.detections=",
    "model.dtype=",
    "model.persons=",
    *(f"model.detector.{key}=" for key in ("proposals", "detections", "min_score", "nms_iou", "merge")),
)


class Origin(msgspec.Struct, frozen=True):
    """Where the first weights came from. A published detector does not say which photos it has seen."""

    source: str | None = None
    checksum: str | None = None
    trained_on: tuple[str, ...] = ()
    unknown_photos: bool = False


class Tuned(msgspec.Struct, frozen=True):
    """What was chosen on the held-out photos."""

    sigma: float = PAPER_SIGMA
    min_score: float = DEFAULT_MIN_SCORE


class Record(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    config: Config
    vocabulary: Vocabulary
    classes: tuple[str, ...]
    origin: Origin = Origin()
    data_checksum: str = ""
    tuned: Tuned = Tuned()
    seconds: float = 0.0
    """How long the steps took, once the run has finished."""
    bundled: bool = False
    """A bundle leaves out the detector, which it takes from `model.init`."""
    trained_on: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True)
class Run:
    record: Record
    weights: Weights
    density_code: str | None = None

    @property
    def config(self) -> Config:
        return self.record.config

    @property
    def model(self) -> InteractNet:
        return InteractNet(self.config.model, self.record.vocabulary, self.record.classes, self.density_code)

    @property
    def inference(self) -> InferenceConfig:
        """The config's settings, with the tuned values where it leaves them open."""
        given, tuned = self.config.inference, self.record.tuned
        min_score = tuned.min_score if given.min_score is None else given.min_score
        return msgspec.structs.replace(given, sigma=given.sigma or tuned.sigma, min_score=min_score)

    def with_record(self, **changes: object) -> "Run":
        return dataclasses.replace(self, record=msgspec.structs.replace(self.record, **changes))


def is_run(path: AnyPath) -> bool:
    return (epath.Path(path).expanduser() / RECORD).exists()


def open_run(path: AnyPath | None, overrides: Sequence[str] = (), trust_code: bool = False) -> Run:
    """Open a run folder, the bundled model, or a published detector's weights as a run without branches."""
    folder = epath.Path(path or BUNDLED).expanduser()
    if not is_run(folder):
        if not folder.is_file():
            raise UserError(
                f"{folder}: not a run folder; it {'has no ' + RECORD if folder.exists() else 'does not exist'}"
            )
        return _open_detector(str(folder), overrides)
    for text in overrides:
        if "=" in text and not text.startswith(_FREE_AFTER_TRAINING):
            free = ", ".join(key.rstrip("=.") for key in _FREE_AFTER_TRAINING)
            raise UserError(f"{text}: only these can change after training: {free}")
    record = read_record(folder)
    code = None
    if density_file(record.config.model.density):
        if not trust_code:
            raise UserError(
                f"{folder / DENSITY}: this run's density head is Python code; read it, then pass --trust-code"
            )
        code = read_text(folder / DENSITY)
    return Run(record, read_weights(folder, record), code).with_record(config=override(record.config, overrides))


def _open_detector(file: str, overrides: Sequence[str]) -> Run:
    from hoi_jax.config_files import load_config
    from hoi_jax.weights.initial import initialise

    kind = read_published(file).kind
    config = load_config("vcoco_plus" if kind == "detr" else "coco_detector")
    config = override(
        config, ["model.branches=false", "model.detector.merge=false", "train.freeze=[detector]", *overrides]
    )
    config = msgspec.structs.replace(config, model=msgspec.structs.replace(config.model, init=file))
    model, weights, origin = initialise(config, Vocabulary(COCO_OBJECTS))
    return Run(Record(config=config, vocabulary=model.vocabulary, classes=model.classes, origin=origin), weights)


def read_record(folder: AnyPath) -> Record:
    file = epath.Path(folder).expanduser() / RECORD
    version = read_json(file, dict[str, msgspec.Raw]).get("format")
    if version != msgspec.Raw(str(FORMAT)):
        raise UserError(f"{file}: not a run of format {FORMAT}; if a newer hoi-jax wrote it, upgrade")
    return read_json(file, Record)


def read_weights(path: AnyPath, record: Record, quiet: bool = False) -> Weights:
    """The final weights or, for a run that has not finished, those of its last checkpoint."""
    folder = epath.Path(path).expanduser()
    if (folder / TRAINED).exists():
        trained = read_safetensors(folder / TRAINED)
    else:
        from hoi_jax.training.checkpoints import latest_weights

        step, trained = latest_weights(folder)
        if not quiet:
            note(f"{folder} has not finished; using its checkpoint at step {step}")
    if not record.bundled:
        return read_safetensors(folder / FROZEN) | trained
    detector = read_published(str(record.config.model.init), record.config.model.detector.norm_epsilon).weights
    return detector | {path: value.astype(np.float32) for path, value in trained.items()}


def read_log(folder: AnyPath) -> list[dict[str, float]]:
    """The log's whole lines. A killed run may have left half of one."""
    file = epath.Path(folder).expanduser() / LOG
    return [json.loads(line) for line in read_text(file).split("\n")[:-1]] if file.exists() else []


def write_weights(file: AnyPath, weights: Weights) -> None:
    write_atomically(file, save({path: np.ascontiguousarray(value) for path, value in weights.items()}))


def weights_digest(weights: Weights) -> str:
    state = hashlib.sha256()
    for path in sorted(weights):
        state.update(path.encode())
        state.update(np.ascontiguousarray(weights[path]).data)
    return state.hexdigest()[:32]


def write_bundle(run: Run, out: AnyPath) -> None:
    """A small run folder for sharing: the branches in float16, without the frozen detector or local paths."""
    config, folder = run.config, epath.Path(out)
    if "detector" not in config.train.freeze or config.model.frozen_copy or is_run(str(config.model.init)):
        raise UserError("only a run that froze a published detector can be bundled")
    if folder.exists() and any(folder.iterdir()) and not (is_run(folder) and read_record(folder).bundled):
        raise UserError(f"{out}: this folder is neither empty nor a bundle")
    head = {path: value.astype(np.float16) for path, value in run.weights.items() if not path.startswith("detector/")}
    write_weights(folder / TRAINED, head)
    if run.density_code:
        write_atomically(folder / DENSITY, run.density_code.encode())
    config = override(config, ["data.root=null"])
    write_json(folder / RECORD, msgspec.structs.replace(run.record, config=config, bundled=True))
