"""`check` and `prepare`."""

import itertools
from collections.abc import Sequence

import numpy as np

from hoi_jax.console import note, print_table, results
from hoi_jax.data.checks import inspect_photos, shared_photos, with_inspections
from hoi_jax.data.dataset import Dataset, Fault, raise_fatal
from hoi_jax.data.formats import list_splits, read_dataset
from hoi_jax.data.prepared import write_prepared
from hoi_jax.errors import UserError
from hoi_jax.evaluation.hico import class_titles, pair_classes
from hoi_jax.evaluation.labels import flatten


def check(data: str, split: str | None) -> list[Fault]:
    """Print the counts and the faults of one split, or of all, and return the faults."""
    datasets, faults = {}, []
    for name in [split] if split else list_splits(data):
        try:
            datasets[name] = dataset = _inspected(data, name)
        except UserError as error:
            if split:
                raise
            faults.append(Fault(data, f"split {name}", str(error)))
            continue
        results.print(
            f"\n{name}: {len(dataset.photos)} photos, {dataset.protocol} labels in {dataset.file}", soft_wrap=True
        )
        _print_counts(dataset)
        faults += dataset.faults
    for (name, first), (other, second) in itertools.combinations(datasets.items(), 2):
        if name not in other and other not in name:  # trainval holds train and val by design.
            faults += shared_photos(first, second, fatal=first.protocol == "own")
    faults = list(dict.fromkeys(faults))
    for fault in faults:
        print(f"{'error' if fault.fatal else 'warning'}: {fault}")
    errors = sum(fault.fatal for fault in faults)
    print(f"\n{errors} errors, which stop a run, and {len(faults) - errors} warnings")
    return faults


def prepare(data: str, splits: Sequence[str], labels_only: Sequence[str], out: str) -> None:
    for name in dict.fromkeys([*splits, *labels_only]) or list_splits(data):
        dataset = read_dataset(data, name) if name in labels_only else _inspected(data, name)
        raise_fatal(dataset.faults)
        write_prepared(dataset, out, name)
        note(f"Prepared {name}: {len(dataset.photos)} photos")


def _inspected(data: str, split: str) -> Dataset:
    dataset = read_dataset(data, split)
    return with_inspections(dataset, inspect_photos(dataset.photos))


def _print_counts(dataset: Dataset) -> None:
    labels, vocabulary = flatten(dataset), dataset.vocabulary

    def rows(kind: str, names: Sequence[str], numbers: np.ndarray) -> list[tuple[str, str, str]]:
        return [
            (kind, name, str(count))
            for name, count in zip(names, np.bincount(numbers, minlength=len(names)), strict=True)
        ]

    if dataset.classes:
        interactions = rows("pairs", class_titles(dataset), pair_classes(dataset, labels))
    else:
        interactions = rows("persons", vocabulary.verbs, np.nonzero(labels.actions)[1]) + rows(
            "pairs", vocabulary.role_titles, labels.pair_role
        )
    print_table(["", "class", "count"], rows("boxes", vocabulary.objects, labels.labels) + interactions, left=2)
