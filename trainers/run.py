"""A run's folder: what was asked for, the log, the checkpoint and the result."""

import errno
import io
import json
import os
import pickle
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from pathlib import Path
from typing import Any, TextIO

import torch
from filelock import FileLock, Timeout
from yacs.config import CfgNode

from protect import distributed
from protect.atomic import PARTIAL_PREFIX, write_files
from protect.classifier.saved_model import DESCRIPTION_FILE, TENSOR_FILE
from protect.configs.defaults import INCIDENTAL
from protect.configs.merge import flatten
from protect.console import is_aside
from protect.trainers.loading import EPOCH_PREFIX
from protect.trainers.records import (
    CHECKPOINT_FILE,
    CONFIG_FILE,
    CONFUSION_FILE,
    CURVES_FOLDER,
    INPUTS_FILE,
    LOG_FILE,
    METRICS_FILE,
    SHOTS_FILE,
    recorded_settings,
)
from protect.trainers.run_inputs import RunInputs

LOCK_FILE = ".lock"
MODEL_FILES = (DESCRIPTION_FILE, TENSOR_FILE)
RECORDS = (CONFIG_FILE, LOG_FILE, SHOTS_FILE, METRICS_FILE, INPUTS_FILE, CHECKPOINT_FILE, CURVES_FOLDER, CONFUSION_FILE)


def _foreign_files(folder: Path) -> list[str]:
    """What a run would write over in a folder, and no run left there."""

    def present(*names: str) -> list[str]:
        return [name for name in names if os.path.lexists(folder / name)]

    if not recorded_settings(folder):
        return present(*MODEL_FILES, *RECORDS) + [path.name for path in folder.glob(f"{EPOCH_PREFIX}[0-9]*")]
    # A run saves its model after a checkpoint, and removes that only once it has its metrics.
    return [] if present(CHECKPOINT_FILE, METRICS_FILE) else present(*MODEL_FILES)


def _read_record(path: Path) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(content := json.loads(path.read_bytes()), dict):
            return content
    raise ValueError(f"{path} is damaged. Delete the run to do it again.")


def _check_digests(recorded: Mapping[str, str], current: Mapping[str, str], record: Path) -> None:
    if changed := [name for name, digest in recorded.items() if digest != current.get(name)]:
        raise ValueError(f"The {changed[0]} changed after {record} was written. Undo that, or delete the run.")


def _check_shots(folder: Path, inputs: RunInputs) -> None:
    if (path := folder / SHOTS_FILE).exists() and path.read_bytes() != inputs.shots:
        raise ValueError(f"The training images or their labels are no longer those of {path}. Delete that run.")


class _Tee(io.TextIOBase):
    def __init__(self, *streams: TextIO) -> None:
        self._streams = streams

    def write(self, text: str) -> int:
        for stream in self._streams:
            stream.write(text)
            stream.flush()
        return len(text)


class RunFolder:
    """Refuses a folder that holds another run or someone else's files. Under torchrun, one process writes."""

    _inputs: RunInputs

    def __init__(self, cfg: CfgNode) -> None:
        self.cfg, self.path = cfg, Path(cfg.OUTPUT_DIR)
        self._resumed_from = Path(cfg.RESUME or cfg.OUTPUT_DIR)
        if self._resumed_from != self.path and not (self._resumed_from / CHECKPOINT_FILE).exists():
            raise FileNotFoundError(f"There is no unfinished run to resume in {cfg.RESUME}.")
        for folder in {self.path, self._resumed_from}:
            self._check_same_run(folder)
        self._was_finished = self.is_finished

    def _check_same_run(self, folder: Path) -> None:
        if foreign := _foreign_files(folder):
            raise FileExistsError(
                f"{folder} already holds another run or model, or files that this run would replace: "
                f"{', '.join(foreign)}. Choose another output folder."
            )
        recorded = recorded_settings(folder)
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
        return _read_record(self.path / METRICS_FILE)

    def write(self, name: str, content: bytes | str) -> None:
        if distributed.is_writer():
            write_files({self.path / name: content})

    def check_finished_on(self, inputs: RunInputs) -> None:
        """A finished run stands only for the files that it was given."""
        if (record := self.path / INPUTS_FILE).exists():
            _check_digests(_read_record(record), inputs.for_training | inputs.for_testing, record)
        _check_shots(self.path, inputs)

    @contextmanager
    def claimed(self, inputs: RunInputs) -> Iterator[dict[str, Any] | None]:
        """Keep other jobs out of the folder, and record the config and the shots. Yields any checkpoint."""
        self._inputs = inputs
        distributed.wait_for_all()  # so that none takes this job's first files for another's
        with ExitStack() as held:
            if distributed.is_writer():
                self._lock(held)
            if self.is_finished:
                self.check_finished_on(inputs)
            checkpoint = self._load_checkpoint()
            distributed.wait_for_all()
            self._record_start()
            yield checkpoint
        if distributed.is_writer() and self.is_finished:
            with suppress(OSError):
                (self.path / LOCK_FILE).unlink()
        distributed.wait_for_all()  # the job's next run may read this one

    def _lock(self, held: ExitStack) -> None:
        """The system frees the lock of a process that is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(self.path / LOCK_FILE, timeout=0))
        except Timeout:
            raise FileExistsError(
                f"Another process is already doing this run, in {self.path}. Let it finish, or stop it first."
            ) from None
        # Another job may have come and gone while this one loaded its backbone.
        self._check_same_run(self.path)
        if self.is_finished and not self._was_finished:
            raise FileExistsError(f"Another process has just finished this run, in {self.path}.")

    def _record_start(self) -> None:
        if distributed.is_writer():
            for leftover in self.path.glob(f"{PARTIAL_PREFIX}*"):  # of a process that was killed while it wrote
                shutil.rmtree(leftover, ignore_errors=True)
        if not (self.path / CONFIG_FILE).exists():
            self.write(CONFIG_FILE, self.cfg.dump())
        if not self.cfg.EVAL.ONLY:
            self.write(SHOTS_FILE, self._inputs.shots)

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
        self.write_tensors(CHECKPOINT_FILE, state | {"inputs": self._inputs.for_training})

    def _load_checkpoint(self) -> dict[str, Any] | None:
        paths = (folder / CHECKPOINT_FILE for folder in (self.path, self._resumed_from))
        if not (path := next(filter(Path.exists, paths), None)):
            return None
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        except (pickle.UnpicklingError, RuntimeError, EOFError) as error:
            raise ValueError(f"{path} is damaged. Delete it to train from the beginning.") from error
        _check_digests(checkpoint.get("inputs", {}), self._inputs.for_training, path)
        _check_shots(path.parent, self._inputs)
        return checkpoint

    def finish(self, metrics: dict[str, Any]) -> None:
        self.write(INPUTS_FILE, json.dumps(self._inputs.for_training | self._inputs.for_testing, indent=2) + "\n")
        self.write(METRICS_FILE, json.dumps(metrics, indent=2) + "\n")
        if distributed.is_writer():
            (self.path / CHECKPOINT_FILE).unlink(missing_ok=True)
