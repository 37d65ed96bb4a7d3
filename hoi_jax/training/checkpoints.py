"""Asynchronous, atomic checkpoints through orbax."""

import contextlib
import errno
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from hoi_jax.errors import UserError
from hoi_jax.runs import CHECKPOINTS
from hoi_jax.structures import Weights
from hoi_jax.training.step import State

# Orbax logs at length, once for each array, what it also raises.
logging.getLogger("absl").setLevel(logging.CRITICAL)
logging.getLogger("asyncio").addFilter(lambda record: "/orbax/" not in record.getMessage())


def _ignore_closed_loops(unraisable: Any, report: Callable = sys.unraisablehook) -> None:
    """After one write has failed, each of TensorStore's others reports that nobody is waiting for it."""
    if str(unraisable.exc_value) != "Event loop is closed":
        report(unraisable)


sys.unraisablehook = _ignore_closed_loops


class Checkpoints:
    def __init__(self, run_folder: epath.Path) -> None:
        self._folder = run_folder.resolve() / CHECKPOINTS
        options = ocp.CheckpointManagerOptions(max_to_keep=2, cleanup_tmp_directories=True)
        self._manager = ocp.CheckpointManager(self._folder, options=options)

    @property
    def latest(self) -> int | None:
        return self._manager.latest_step()

    def save(self, step: int, state: State) -> None:
        """Returns once the state is copied off the devices."""
        if step != self.latest:
            with self._explained():
                self._manager.save(step, args=ocp.args.StandardSave(state), force=True)

    def restore(self, like: State) -> State:
        """`like` gives the shapes and the devices, which need not be those of the run that saved it."""
        return self._manager.restore(self.latest, args=ocp.args.StandardRestore(like))

    def raise_if_failed(self) -> None:
        with self._explained():
            self._manager.check_for_errors()

    def close(self) -> None:
        with self._explained():
            self._manager.close()

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
            steps = _steps(self._folder)
            kept = f"the last good one, at step {max(steps)}, is kept" if steps else "there is no earlier one"
            root: BaseException = error
            while root.__cause__:
                root = root.__cause__
            cause = os.strerror(errno.ENOSPC) if os.strerror(errno.ENOSPC) in str(root) else str(root)[:300]
            raise UserError(f"{self._folder}: a checkpoint could not be written ({cause}); {kept}") from None


def _steps(folder: epath.Path) -> list[int]:
    return ocp.utils.checkpoint_steps(folder) if folder.exists() else []


def has_checkpoint(run_folder: epath.Path) -> bool:
    return bool(_steps(run_folder / CHECKPOINTS))


def latest_weights(run_folder: epath.Path) -> tuple[int, Weights]:
    folder = run_folder.resolve() / CHECKPOINTS
    if not (steps := _steps(folder)):
        raise UserError(f"{run_folder}: this run has not saved any weights yet")
    path, reader = folder / str(max(steps)) / "default", ocp.PyTreeCheckpointer()
    tree = {"weights": reader.metadata(path).item_metadata.tree["weights"]}
    as_numpy = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), tree)
    return max(steps), reader.restore(path, args=ocp.args.PyTreeRestore(tree, as_numpy, partial_restore=True))[
        "weights"
    ]
