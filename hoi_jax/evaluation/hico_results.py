"""HICO-DET's result files: a MATLAB cell array of classes × photos for each object, or one for all."""

import io

import numpy as np
from etils import epath

from hoi_jax.data.dataset import Dataset
from hoi_jax.data.hico import read_mat
from hoi_jax.errors import UserError, some
from hoi_jax.evaluation.ap import rows_by_label
from hoi_jax.evaluation.detections import Detections, concatenate
from hoi_jax.evaluation.hico import class_titles
from hoi_jax.evaluation.vcoco import LAST_PIXEL
from hoi_jax.files import write_atomically
from hoi_jax.vocabulary import COCO_OBJECTS, positions


def _files(dataset: Dataset) -> dict[str, list[int]]:
    """The classes in each file. Files are numbered in COCO's order of objects."""
    objects = [hoi.object for hoi in dataset.classes]
    numbers = positions(objects, COCO_OBJECTS)
    if (numbers < 0).any():
        numbers = positions(objects, dataset.vocabulary.objects)
    return {f"detections_{n + 1:02d}.mat": np.flatnonzero(numbers == n).tolist() for n in np.unique(numbers)}


def read_mats(path: epath.Path, dataset: Dataset) -> Detections:
    titles = class_titles(dataset)
    whole = path / "detections.mat" if path.is_dir() else path
    files = (
        {whole: list(range(len(titles)))}
        if whole.exists()
        else {path / name: rows for name, rows in _files(dataset).items()}
    )
    if missing := [file.name for file in files if not file.exists()]:
        raise UserError(f"{path}: it lacks {some(missing)}")
    parts = []
    for file, labels in files.items():
        cells = read_mat(file, "all_boxes", squeeze=False)["all_boxes"]
        if cells.shape != (len(labels), len(dataset.photos)) or cells.dtype != object:
            raise UserError(
                f"{file}: all_boxes is {' × '.join(map(str, cells.shape))}, but {dataset.file} needs cells for "
                f"{len(labels)} classes × {len(dataset.photos)} photos; are these results for another split? "
                "(QPIC's labels omit some photos, unless anno.mat is beside them.)"
            )
        filled = [(i, cell) for i, cell in enumerate(cells.flat) if cell.size]
        if any(cell.ndim != 2 or cell.shape[1] != 9 or cell.dtype.kind not in "iuf" for _, cell in filled):
            raise UserError(f"{file}: each cell must be empty or n × 9 numbers")
        rows = np.concatenate([np.zeros((0, 9)), *(cell for _, cell in filled)])
        place = np.repeat(np.array([i for i, _ in filled], int), [len(cell) for _, cell in filled])
        row, photo = np.divmod(place, len(dataset.photos))
        parts.append(
            Detections(
                titles, photo, np.array(labels)[row], rows[:, :4] + LAST_PIXEL, rows[:, 4:8] + LAST_PIXEL, rows[:, 8]
            )
        )
    return concatenate(parts)


def write_mats(path: epath.Path, dataset: Dataset, detections: Detections) -> None:
    """Write one file if `path` ends in `.mat`, and otherwise a folder with a file per object."""
    from scipy.io import savemat

    found = detections.in_classes(class_titles(dataset))
    rows_of = rows_by_label(found.label, found.classes)
    single = {path: list(range(len(found.classes)))}
    for file, labels in (
        single if path.suffix == ".mat" else {path / name: rows for name, rows in _files(dataset).items()}
    ).items():
        cells = np.empty((len(labels), len(dataset.photos)), object)
        cells.fill(np.zeros((0, 0)))
        for row, label in enumerate(labels):
            part = found[rows_of[label][np.argsort(found.photo[rows_of[label]], kind="stable")]]
            table = np.column_stack([part.human - LAST_PIXEL, part.target - LAST_PIXEL, part.score])
            photos, starts = np.unique(part.photo, return_index=True)
            for photo, cell in zip(photos, np.split(table, starts)[1:], strict=True):
                cells[row, photo] = cell
        savemat(buffer := io.BytesIO(), {"all_boxes": cells}, do_compression=True)
        write_atomically(file, buffer.getvalue())
