"""Digests of the files that a config only names, by which a run knows that they are still the same."""

import csv
import hashlib
import io
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from yacs.config import CfgNode

from protect import distributed
from protect.datasets.base import DatasetBase, Datum
from protect.encoders.workers import in_streams
from protect.trainers.loading import find_model, model_digest


@dataclass(frozen=True)
class RunInputs:
    shots: bytes  # the training images and their labels, as CSV
    for_training: dict[str, str]  # digests, under the names that an error gives them
    for_testing: dict[str, str]  # these may change until the run has finished


def read_inputs(cfg: CfgNode, dataset: DatasetBase, backbone_weights: str) -> RunInputs:
    def listing(items: Sequence[Datum]) -> list[tuple[str, str]]:
        root = os.path.join(Path(cfg.DATASET.ROOT), "")
        return [(item.impath.removeprefix(root), dataset.tree.full_name(dataset.node_of(item))) for item in items]

    def outline(items: Sequence[Datum]) -> str:
        """Sizes stand for contents, so that passing over a finished run does not read a whole test set."""
        return _digest([listing(items), [_file_size(item.impath) for item in items]])

    training = {"backbone's weights": backbone_weights, "tree": _digest([dataset.tree.parents, dataset.tree.texts])}
    if not cfg.EVAL.ONLY:
        training["training images"] = _digest(_contents(dataset.train_x, cfg.DATALOADER.NUM_WORKERS))
        if cfg.MODEL.INIT_WEIGHTS:
            training["initial weights"] = model_digest(find_model(Path(cfg.MODEL.INIT_WEIGHTS)))
        if cfg.TEST.FINAL_MODEL == "best_val":
            training["validation images"] = outline(dataset.val)
    is_tested = cfg.EVAL.ONLY or not cfg.TEST.NO_TEST
    testing = {"test images": outline(getattr(dataset, cfg.TEST.SPLIT))} if is_tested else {}

    shots = io.StringIO()
    csv.writer(shots, lineterminator="\n").writerows([("path", "label"), *listing(dataset.train_x)])
    return RunInputs(shots.getvalue().encode(errors="surrogateescape"), training, testing)


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def _contents(items: Sequence[Datum], workers: int) -> list[str | None]:
    paths = [item.impath for item in items[distributed.share(len(items))]]
    own = list(in_streams(_file_digest, paths, workers))
    return [digest for part in distributed.join_objects(own, len(items)) for digest in part]


# A file that cannot be read is left to the check that names all such images together.


def _file_digest(path: str) -> str | None:
    try:
        return hashlib.sha256(Path(path).read_bytes()).hexdigest()
    except OSError:
        return None


def _file_size(path: str) -> int | None:
    return os.path.getsize(path) if os.path.isfile(path) else None
