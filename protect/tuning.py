"""Train a registered method for `fit`, in a work folder from which an interrupted call resumes."""

import hashlib
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from protect.datasets.base import DatasetBase, Datum
from protect.encoders.backbone import Backbone
from protect.encoders.cache import cache_folder
from protect.guest import borrowed_generators
from protect.hierarchy.tree import Tree
from protect.trainers.config import build_config
from protect.trainers.method import Method
from protect.trainers.methods.lora_head import LoRAHead
from protect.trainers.native import native_trainer


class Tuning:
    def __init__(self, recipe: Mapping[str, Any], backbone: Backbone, tree: Tree, train: Sequence[Datum]) -> None:
        self._recipe, self._tree, self._train = {**recipe, "MODEL.BACKBONE.NAME": backbone.name}, tree, train
        # Named for all that decides the result, so that only the same call finds its checkpoint.
        files = [(item.impath, item.label, item.node, os.stat(item.impath).st_mtime_ns) for item in train]
        identity = [self._recipe, backbone.weights_id, tree.to_dict(), files, os.getcwd()]
        name = hashlib.sha256(json.dumps(identity, sort_keys=True, default=str).encode()).hexdigest()[:24]
        self._folder = _work_folders() / name

    def run(self) -> tuple[Method, int]:
        """The trained method, and its number of epochs."""
        cfg = build_config(self._recipe | {"OUTPUT_DIR": str(self._folder)})
        dataset = DatasetBase(self._train, tree=Tree(**self._tree.to_dict()))  # a copy, which moves to the device
        with borrowed_generators():
            trainer = native_trainer(cfg.TRAINER.NAME)(cfg, dataset)
            if isinstance(trainer.model, LoRAHead):
                trainer.model.fits_head = False
            if trainer.run.is_finished:
                trainer.load_model(str(self._folder))
            else:
                trainer.train()
        return trainer.model.eval(), trainer.max_epoch

    def discard(self) -> None:
        """Only once nothing that follows the training can be interrupted."""
        shutil.rmtree(self._folder, ignore_errors=True)


def _work_folders() -> Path:
    folder = cache_folder() / "fits"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder if os.access(folder, os.W_OK) else Path(mkdtemp(prefix="protect-fit-"))
