"""A TensorBoard event file that is written on the caller's thread.

``SummaryWriter`` starts a thread, which outlives a writer that nobody closes and dies for good
at its first failed write.
"""

import io
import os
import socket
import time
from itertools import count
from typing import Any

from tensorboard.compat import tf
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter
from torch.utils.tensorboard import summary

_FILE_NUMBERS = count()


class EventFile:
    """Has the methods of ``SummaryWriter`` that we use. Events wait in memory for ``flush()``."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._pending: list[Any] = []
        self._file: Any = self._create()

    def get_logdir(self) -> str:
        return self._folder

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._add(summary.scalar(tag, value), step)

    def add_text(self, tag: str, text: str, step: int) -> None:
        self._add(summary.text(tag, text), step)

    def add_image(self, tag: str, image: Any, step: int, dataformats: str) -> None:
        self._add(summary.image(tag, image, dataformats=dataformats), step)

    def add_custom_scalars(self, layout: dict[str, Any]) -> None:
        self._add(summary.custom_scalars(layout), 0)

    def flush(self) -> None:
        events, self._pending = self._pending, []
        if events:
            # A failed write may leave half a record, and nothing after that can be read.
            file, self._file = self._file or self._create(), None
            _append(file, events)
            self._file = file

    def _add(self, content: Any, step: int) -> None:
        self._pending.append(Event(wall_time=time.time(), step=step, summary=content))

    def _create(self) -> Any:
        tf.io.gfile.makedirs(self._folder)
        writer = f"{socket.gethostname()}.{os.getpid()}.{next(_FILE_NUMBERS)}.ckpt_callbacks"
        path = f"{self._folder}/events.out.tfevents.{int(time.time()):010d}.{writer}"
        file = tf.io.gfile.GFile(path, "wb")
        _append(file, [Event(wall_time=time.time(), file_version="brain.Event:2")])
        return file


def _append(file: Any, events: list[Any]) -> None:
    records = io.BytesIO()
    for event in events:
        RecordWriter(records).write(event.SerializeToString())
    file.write(records.getvalue())
    file.flush()
