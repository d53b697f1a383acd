"""Upstream's log lines and TensorBoard's curves, read off the device only when they are printed."""

import math
import time
from collections import defaultdict
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from tqdm import tqdm

from protect.console import say


class Progress:
    def __init__(self, first_step: int, total_steps: int, board_folder: Path | None, as_bar: bool) -> None:
        self._first_step, self._total_steps = first_step, total_steps
        self._started = self._step_ended = self._data_arrived = time.perf_counter()
        self._unread: list[tuple[int, dict[str, Any]]] = []
        self._this_epoch: dict[str, list[float]] = defaultdict(list)
        self._bar = tqdm(None, "Training", total_steps, False, initial=first_step, mininterval=2) if as_bar else None
        self._curves = None
        if board_folder:
            from protect.trainers.curves import Curves  # prediction imports this file, and has no use for TensorBoard

            self._curves = Curves(board_folder, first_step)

    def start_epoch(self) -> None:
        self.read()
        self._this_epoch.clear()

    def data_arrived(self) -> None:
        self._data_arrived = time.perf_counter()

    def record(self, step: int, measurements: Mapping[str, Any]) -> None:
        now = time.perf_counter()
        times = {"time": now - self._step_ended, "data": self._data_arrived - self._step_ended}
        self._unread.append((step, times | dict(measurements)))
        self._step_ended = now
        if self._bar:
            self._bar.update()

    def read(self) -> None:
        """Take in the measurements so far, and stop if the loss is no longer a number."""
        unread, self._unread = self._unread, []
        for step, measurements in unread:
            for name, value in measurements.items():
                self._this_epoch[name].append(float(value))
            if not math.isfinite(float(measurements.get("loss", 0))):
                raise FloatingPointError(
                    f"The loss became {float(measurements['loss'])} at step {step + 1}, so training stopped and "
                    "no model was saved. Try a lower OPTIM.LR."
                )

    def print_line(self, position: str, steps_done: int, rate: float) -> None:
        self.read()
        if self._bar:
            self._bar.set_postfix(loss=self._this_epoch.get("loss", [None])[-1], refresh=False)
            return
        parts = [position]
        for name, values in self._this_epoch.items():
            digits = 3 if name in ("time", "data") else 4
            parts.append(f"{name} {values[-1]:.{digits}f} ({sum(values) / len(values):.{digits}f})")
        pace = (time.perf_counter() - self._started) / (steps_done - self._first_step)
        say(*parts, f"lr {rate:.4e} eta {timedelta(seconds=int(pace * (self._total_steps - steps_done)))}")
        self.plot("train", {name: values[-1] for name, values in self._this_epoch.items()} | {"lr": rate}, steps_done)

    def plot(self, group: str, values: Mapping[str, float], step: int) -> None:
        if self._curves:
            self._curves.add({f"{group}/{name}": value for name, value in values.items()}, step)

    def end_training(self) -> None:
        if self._bar:
            self._bar.close()
