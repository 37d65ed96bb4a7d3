"""Keeping a second live run out of a run folder."""

import contextlib
import threading
import time
import uuid
from collections.abc import Iterator

import filelock
from etils import epath

from hoi_jax.errors import UserError
from hoi_jax.files import is_remote

LOCK = ".lock"
HEARTBEAT_SECONDS = 10.0


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    """On a disk the system holds the lock, so it goes with the process, however that ends."""
    if is_remote(folder):
        with leased(folder):
            yield
        return
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / LOCK)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise _in_use(folder) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def leased(folder: epath.Path, heartbeat: float = HEARTBEAT_SECONDS) -> Iterator[None]:
    """A bucket has no locks. The owner keeps rewriting a file, and one that stops changing is free."""
    file, done = folder / LOCK, threading.Event()

    def changes_within(seconds: float, text: str) -> bool:
        time.sleep(seconds)
        return file.exists() and file.read_text() != text

    def beat() -> str:
        file.write_text(token := uuid.uuid4().hex)
        return token

    def keep_beating() -> None:
        while not done.wait(heartbeat):
            with contextlib.suppress(OSError):  # The next beat tries again.
                beat()

    # The second look catches a run that started at the same moment: the last to write wins.
    if (file.exists() and changes_within(3 * heartbeat, file.read_text())) or changes_within(heartbeat / 5, beat()):
        raise _in_use(folder)
    (thread := threading.Thread(target=keep_beating, daemon=True)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        file.unlink(missing_ok=True)


def _in_use(folder: epath.Path) -> UserError:
    return UserError(f"{folder}: another run is training in this folder")
