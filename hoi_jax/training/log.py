"""The training log, as JSON Lines and for TensorBoard. Only the first host writes it."""

import io
import json
import time

from etils import epath
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from hoi_jax.devices import is_chief
from hoi_jax.files import is_remote, write_atomically
from hoi_jax.runs import LOG, read_log

EVENTS = "tensorboard/events.out.tfevents.0.hoi-jax"


class Log:
    def __init__(self, folder: epath.Path, step: int) -> None:
        """Whatever an earlier process logged after `step` is dropped, since those steps are about to be redone."""
        self._files = (folder / LOG, folder / EVENTS)
        self.entries = [entry for entry in read_log(folder) if entry["step"] <= step and step > 0]
        self.flush()

    def write(self, step: int, values: dict[str, float]) -> None:
        self.entries.append(entry := {"step": step, "time": round(time.time(), 1), **values})
        if is_chief() and not is_remote(self._files[0]):  # A bucket cannot append, and waits for `flush`.
            for file, content in zip(self._files, _encode([entry]), strict=True):
                with open(file, "ab") as opened:
                    opened.write(content)

    def flush(self) -> None:
        if is_chief():
            for file, content in zip(self._files, _encode(self.entries), strict=True):
                write_atomically(file, content)


def _encode(entries: list[dict[str, float]]) -> tuple[bytes, bytes]:
    writer = RecordWriter(events := io.BytesIO())
    for entry in entries:
        event = Event(step=int(entry["step"]), wall_time=entry["time"])
        for name, value in entry.items():
            if name not in ("step", "time"):
                event.summary.value.add(tag=name, simple_value=value)
        writer.write(event.SerializeToString())
    return "".join(json.dumps(entry) + "\n" for entry in entries).encode(), events.getvalue()
