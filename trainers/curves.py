"""TensorBoard's event file, written in the caller's thread.

`SummaryWriter` has a thread of its own, which dies with a traceback when the disk is full.
"""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter


class Curves:
    def __init__(self, folder: Path, first_step: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._append(file_version="brain.Event:2")
        # This hides what a killed run plotted after its last checkpoint.
        self._append(step=first_step + 1, session_log={"status": SessionLog.START})

    def add(self, values: Mapping[str, float], step: int) -> None:
        self._append(step=step, summary={"value": [{"tag": tag, "simple_value": x} for tag, x in values.items()]})

    def _append(self, **fields: Any) -> None:
        with self._path.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())
