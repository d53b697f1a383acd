"""A run's folder: what was asked for, the log, the checkpoint and the result."""

import csv
import errno
import hashlib
import io
import json
import os
import pickle
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any, TextIO

import torch
from yacs.config import CfgNode

from protect.atomic import PARTIAL_PREFIX, write_files
from protect.classifier.saved_model import DESCRIPTION_FILE
from protect.configs.defaults import INCIDENTAL
from protect.configs.merge import flatten, read_settings
from protect.console import is_aside
from protect.datasets.base import DatasetBase
from protect.trainers import distributed

CONFIG_FILE, LOG_FILE, SHOTS_FILE = "config.yaml", "log.txt", "shots.csv"
METRICS_FILE, CHECKPOINT_FILE = "metrics.json", "checkpoint.pt"


def recorded_settings(folder: Path) -> dict[str, Any]:
    return read_settings(folder / CONFIG_FILE) if (folder / CONFIG_FILE).is_file() else {}


class _Tee(io.TextIOBase):
    def __init__(self, *streams: TextIO) -> None:
        self._streams = streams

    def write(self, text: str) -> int:
        for stream in self._streams:
            stream.write(text)
            stream.flush()
        return len(text)


class RunFolder:
    """Refuses a folder that holds another run. Under torchrun, one process writes."""

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg, self.path = cfg, Path(cfg.OUTPUT_DIR)
        self._resumed_from = Path(cfg.RESUME or cfg.OUTPUT_DIR)
        self._inputs: dict[str, str] = {}  # digests of what the config only names
        if self._resumed_from != self.path and not (self._resumed_from / CHECKPOINT_FILE).exists():
            raise FileNotFoundError(f"There is no unfinished run to resume in {cfg.RESUME}.")
        for folder in {self.path, self._resumed_from}:
            self._check_same_settings(folder)

    def _check_same_settings(self, folder: Path) -> None:
        recorded = recorded_settings(folder)
        if not recorded and any((folder / name).exists() for name in (LOG_FILE, DESCRIPTION_FILE, METRICS_FILE)):
            raise FileExistsError(f"{folder} already holds another run or model. Choose another output folder.")
        changes = [
            f"{key} was {recorded[key]!r}, now {value!r}"
            for key, value in flatten(self.cfg)
            if key in recorded and key not in INCIDENTAL and json.dumps(value) != json.dumps(recorded[key])
        ]
        if changes:
            raise FileExistsError(
                f"{folder} holds a run with other settings: {'; '.join(changes)}. "
                "Choose another output folder, or delete this one."
            )

    @property
    def is_finished(self) -> bool:
        return (self.path / METRICS_FILE).exists()

    def read_metrics(self) -> dict[str, Any]:
        return json.loads((self.path / METRICS_FILE).read_bytes())

    def write(self, name: str, content: bytes | str) -> None:
        if distributed.is_writer():
            write_files({self.path / name: content})

    def start(self, dataset: DatasetBase, backbone_weights: str) -> None:
        """Record the config and the shots. Those of a resumed run must be the ones it began with."""
        tree = hashlib.sha256(json.dumps([dataset.tree.parents, dataset.tree.texts]).encode()).hexdigest()
        self._inputs = {"backbone's weights": backbone_weights, "tree": tree}
        shots = io.StringIO()
        root = os.path.join(Path(self.cfg.DATASET.ROOT), "")
        rows = [(x.impath.removeprefix(root), dataset.tree.full_name(dataset.node_of(x))) for x in dataset.train_x]
        csv.writer(shots, lineterminator="\n").writerows([("path", "label"), *rows])
        listing = shots.getvalue().encode(errors="surrogateescape")
        earlier = self._resumed_from / SHOTS_FILE
        if (self._resumed_from / CHECKPOINT_FILE).exists() and earlier.exists() and earlier.read_bytes() != listing:
            raise ValueError(f"The training images or their labels are no longer those of {earlier}. Delete that run.")
        if distributed.is_writer():
            for leftover in self.path.glob(f"{PARTIAL_PREFIX}*"):  # of a process that was killed while it wrote
                shutil.rmtree(leftover, ignore_errors=True)
        self.write(CONFIG_FILE, self.cfg.dump())
        if not self.cfg.EVAL.ONLY:
            self.write(SHOTS_FILE, listing)

    @contextmanager
    def logging(self) -> Iterator[None]:
        """Copy standard output to the log."""
        if is_aside():
            yield
            return
        if not distributed.is_writer():
            with redirect_stdout(_Tee()):
                yield
            return
        try:
            log = (self.path / LOG_FILE).open("a", encoding="utf-8", errors="backslashreplace")
            with log, redirect_stdout(_Tee(sys.stdout, log)):
                yield
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            raise OSError(f"Cannot log to {self.path}: {error.strerror}. Make room, and the run resumes.") from error

    def write_tensors(self, name: str, tensors: object) -> None:
        content = io.BytesIO()
        torch.save(tensors, content)
        self.write(name, content.getvalue())

    def save_checkpoint(self, state: dict[str, Any]) -> None:
        self.write_tensors(CHECKPOINT_FILE, state | {"inputs": self._inputs})

    def load_checkpoint(self) -> dict[str, Any] | None:
        paths = (folder / CHECKPOINT_FILE for folder in (self.path, self._resumed_from))
        if not (path := next(filter(Path.exists, paths), None)):
            return None
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise ValueError(f"{path} is damaged. Delete it to train from the beginning.") from error
        if changed := [name for name, digest in checkpoint.get("inputs", {}).items() if digest != self._inputs[name]]:
            raise ValueError(f"The {changed[0]} changed after {path} was written. Undo that, or delete the run.")
        return checkpoint

    def finish(self, metrics: dict[str, Any]) -> None:
        self.write(METRICS_FILE, json.dumps(metrics, indent=2) + "\n")
        if distributed.is_writer():
            (self.path / CHECKPOINT_FILE).unlink(missing_ok=True)
