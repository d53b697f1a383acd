"""Open a saved model, a run's folder or an upstream checkpoint."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch

from protect.classifier.base import Classifier
from protect.classifier.preset import HEAD_TRAINERS, HeadClassifier
from protect.classifier.saved_model import DESCRIPTION_FILE, NAME_KEYS, SavedModel
from protect.classifier.tower import open_backbones
from protect.configs.merge import canonical, coerce, flatten
from protect.encoders.hardware import choose_device, named_device
from protect.guest import borrowed_generators, on_our_terms
from protect.hierarchy.files import read_tree
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import Tree
from protect.labelled import BATCH_SIZE, PathLike
from protect.model import Model
from protect.trainers.loading import find_model
from protect.trainers.plugins import load_plugins
from protect.trainers.upstream import read_checkpoint

# How a model of ours runs may be changed on loading. What it is may not.
RUNTIME_KEYS = {"MODEL.PRECISION", "USE_CUDA", "MODEL.BACKBONE.NAME"}


@on_our_terms()
def load(
    path: PathLike,
    tree: PathLike | Tree | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    rename: Mapping[str, str] | None = None,
    drop: Collection[str] = (),
    device: str = "auto",
    batch_size: int = BATCH_SIZE,
    reading: Reading | None = None,
    only_to_predict: bool = False,
) -> Model:
    """Open a model on its own tree, or on another, in which the leaves in `rename` have new names.

    An upstream checkpoint records neither its classes nor its config, so it needs `tree` and `settings`.
    `only_to_predict` leaves a preset's memory of its photos on the disk.
    """
    path, settings = Path(path), canonical(settings or {})
    if batch_size < 1 or ((rename or drop) and tree is None):
        raise ValueError("The batch size counts from 1." if batch_size < 1 else "--rename and --drop go with --tree.")
    other_tree = tree if tree is None or isinstance(tree, Tree) else read_tree(Path(tree), reading)
    if (path / DESCRIPTION_FILE).exists():
        saved = SavedModel.load(path, with_photos=not only_to_predict or other_tree is not None)
    elif isinstance(found := find_model(path), Path):
        return _load_upstream(found, other_tree, settings | ({"USE_CUDA": False} if device == "cpu" else {}))
    else:
        saved = found
    if fixed := sorted(set(settings) - RUNTIME_KEYS):
        raise ValueError(f"{path} records its own settings, so {', '.join(fixed)} cannot be set.")

    has_head = saved.settings["TRAINER.NAME"] in HEAD_TRAINERS
    if not (has_head or saved.photos) and only_to_predict:  # a method knows a familiar picture by them
        saved = SavedModel.load(path)
    use_cuda = coerce("USE_CUDA", settings.get("USE_CUDA", True), True)
    place = named_device(device) if use_cuda and (has_head or device != "auto") else choose_device(use_cuda)
    name, precision = settings.get("MODEL.BACKBONE.NAME"), (saved.settings | settings).get("MODEL.PRECISION", "auto")
    model = restore(saved, name and str(name), precision, place, batch_size)
    return model if other_tree is None else model.on_tree(other_tree, rename, drop)


@on_our_terms()
def restore(saved: SavedModel, backbone: str | None, precision: str, device: torch.device, batch_size: int) -> Model:
    backbones = open_backbones(
        backbone or saved.settings["MODEL.BACKBONE.NAME"], precision, device, saved.preprocessing
    )
    saved.check_backbone(*backbones)
    saved.settings["MODEL.BACKBONE.NAME"] = "+".join(part.name for part in backbones)
    classifier: Classifier
    if saved.settings["TRAINER.NAME"] in HEAD_TRAINERS:
        classifier = HeadClassifier.restore(saved, backbones)
    else:
        from protect.trainers.classifier import MethodClassifier  # the presets predict without the trainers

        load_plugins()
        with borrowed_generators():
            classifier = MethodClassifier.restore(saved, backbones[0], "The model")
    return Model(saved, classifier, batch_size)


def _load_upstream(path: Path, tree: Tree | None, settings: dict[str, Any]) -> Model:
    from protect.trainers.classifier import MethodClassifier
    from protect.trainers.config import build_backbone, build_config
    from protect.trainers.native import assign_upstream, native_trainer

    load_plugins()
    tensors = read_checkpoint(path)
    if tree is None or not set(NAME_KEYS) <= set(settings):
        raise ValueError(
            f"{path} is an upstream checkpoint, which records neither its trainer, its backbone nor its classes. "
            "Give --trainer, --backbone, and --labels or --tree."
        )
    trainer = native_trainer(settings["TRAINER.NAME"])
    # The context's length is the one setting that every checkpoint shows.
    length_key = trainer.method_class.config_keys.get("n_ctx")
    shown = {length_key: tensors["ctx"].shape[-2]} if length_key and "ctx" in tensors else {}
    cfg = build_config(shown | settings | {"SEED": 0})
    backbone = build_backbone(cfg)
    with borrowed_generators():
        method = trainer.method_class.from_settings(dict(flatten(cfg)), backbone, tree.leaf_texts)
    assign_upstream(method, tensors, path)
    return Model(SavedModel.of(trainer.model_settings(cfg), backbone, tree, {}), MethodClassifier(method, tree))
