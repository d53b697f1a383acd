"""From a user's images and taxonomy to a calibrated model, on the same trainers as `train.py`."""

import hashlib
import json
import os
import random
import shutil
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from protect.configs.merge import BUNDLED, canonical, read_settings
from protect.datasets.base import INNER_LABEL, DatasetBase, Datum
from protect.datasets.own import Labelled, place_in_tree, read_labelled, tree_of_labels
from protect.datasets.splits import pick_shots
from protect.encoders.cache import cache_folder
from protect.hierarchy.calibration import Calibration
from protect.hierarchy.files import read_tree
from protect.hierarchy.tree import Tree, name_key
from protect.hierarchy.wordnet.trees import WORDNET, wordnet_tree
from protect.model import Model, PathLike, native_trainer
from protect.trainers.config import build_backbone, build_config
from protect.trainers.data import check_readable
from protect.trainers.method import Method
from protect.trainers.native import MethodTrainer
from protect.trainers.plugins import load_plugins

PRESETS = ("fast", "best")
MAX_CALIBRATION_IMAGES = 1000


def fit(
    images: PathLike | None = None,
    tree: PathLike | Tree | None = None,
    *,
    shots: int | None = None,
    preset: str = "fast",
    trainer: str | None = None,
    backbone: str | None = None,
    seed: int = 1,
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Train on class folders or a list of path and label. With a tree and no images, the model is zero-shot.

    `tree` is a tree file or "wordnet"; without it the folders are the tree. `settings` are config keys.
    An interrupted call resumes when it is repeated.
    """
    load_plugins()
    if seed < 0 or (shots is not None and shots < 1):
        raise ValueError("The seed counts from 0, and the shots from 1.")
    labelled = read_labelled(images) if images else []
    taxonomy = _taxonomy(labelled, tree)
    items = place_in_tree(labelled, taxonomy)
    train = pick_shots(items, shots or 0, random.Random(seed))

    given = {"TRAINER.NAME": trainer, "MODEL.BACKBONE.NAME": backbone, "DATASET.NUM_SHOTS": shots, "SEED": seed}
    chosen: dict[str, Any] = {key: value for key, value in given.items() if value is not None} | canonical(
        settings or {}
    )
    recipe = _recipe(preset, chosen.get("TRAINER.NAME"), bool(train)) | chosen
    folder = _work_folder(recipe, taxonomy, train)
    cfg = build_config(recipe | {"OUTPUT_DIR": str(folder)})
    with redirect_stdout(sys.stderr):
        _report_coverage(taxonomy, train)
        run = native_trainer(cfg.TRAINER.NAME)(cfg, DatasetBase(train, tree=taxonomy))
        spare = _spare_images(run, items)
        if run.total_steps:
            check_readable(spare, cfg.DATALOADER.NUM_WORKERS)
        run.train()
        model = Model(run.saved_model(run.max_epoch), run.model)
        shutil.rmtree(folder, ignore_errors=True)
        _calibrate(model, run, spare)
    return model


def _taxonomy(labelled: Sequence[Labelled], source: PathLike | Tree | None) -> Tree:
    if isinstance(source, Tree):
        tree = source
    elif source and source != WORDNET:
        tree = read_tree(Path(source))
    elif not labelled:
        raise ValueError("There is nothing to fit: give images, a tree file, or both.")
    else:
        tree = tree_of_labels(labelled)
        if source == WORDNET:
            if not tree.is_flat:
                raise ValueError(
                    "The images are in nested folders, which are a tree already. Leave out --tree wordnet."
                )
            tree = wordnet_tree(tree.names[1:])
    if len(tree.leaf_nodes) < 2:
        raise ValueError(f"A classifier needs two classes or more, and there is only {tree.leaf_texts[0]!r}.")
    first_with: dict[str, int] = {}
    for leaf in tree.leaf_nodes:
        if (other := first_with.setdefault(name_key(tree.texts[leaf]), leaf)) != leaf:
            raise ValueError(
                f"{tree.full_name(other)!r} and {tree.full_name(leaf)!r} have the same prompt text, "
                f"{tree.texts[leaf]!r}, so they could never be told apart. Give each its own."
            )
    return tree


def _recipe(preset: str, trainer: str | None, has_images: bool) -> dict[str, Any]:
    if preset not in PRESETS:
        raise ValueError(f"The preset must be {' or '.join(PRESETS)}, not {preset!r}.")
    recipes = {name: read_settings(BUNDLED / "fit" / f"{name}.yaml") for name in (*PRESETS, "text", "image")}
    if not has_images:
        return recipes["text"] | {"TRAINER.NAME": "ZeroshotCLIP"}
    if trainer is None:
        return recipes[preset]
    method = native_trainer(trainer).method_class
    costs_by_image = method.prompts_images or method.logits is not Method.logits
    general = recipes["image" if costs_by_image else "text"]
    return next((recipes[name] for name in PRESETS if recipes[name]["TRAINER.NAME"] == trainer), general)


def _work_folder(recipe: Mapping[str, Any], tree: Tree, train: Sequence[Datum]) -> Path:
    """Named for all that decides the result, so that only the same call finds its checkpoint."""
    files = [(item.impath, item.label, item.node, os.stat(item.impath).st_mtime_ns) for item in train]
    weights = build_backbone(build_config(recipe)).weights_id
    identity = json.dumps([recipe, weights, tree.to_dict(), files, os.getcwd()], sort_keys=True, default=str)
    return cache_folder() / "fits" / hashlib.sha256(identity.encode()).hexdigest()[:24]


def _report_coverage(tree: Tree, train: Sequence[Datum]) -> None:
    seen = {item.label for item in train}
    if train and (unseen := [tree.names[leaf] for label, leaf in enumerate(tree.leaf_nodes) if label not in seen]):
        print(f"{len(unseen)} leaves have no images, and are known by their names alone: {', '.join(unseen[:10])}")
    if coarse := sum(item.label == INNER_LABEL for item in train):
        print(f"{coarse} images are labelled with an inner node, and train the levels above it")


def _spare_images(run: MethodTrainer, items: Sequence[Datum]) -> list[Datum]:
    """A sample of the images that are labelled with leaves and are not trained on."""
    trained_on = set() if run.model.is_zero_shot else set(run.dataset.train_x)
    spare = [item for item in items if item not in trained_on and item.label != INNER_LABEL]
    return random.Random(run.cfg.SEED).sample(spare, min(len(spare), MAX_CALIBRATION_IMAGES))


def _calibrate(model: Model, run: MethodTrainer, spare: Sequence[Datum]) -> None:
    """On the method's own cross-validated logits if it has them, else on the spare images."""
    if held_out := run.model.held_out_logits(run.shots):
        model.calibration = Calibration.fit(model.tree, *held_out)
    elif spare:
        model.calibrate(spare)
    if model.calibration:
        print(f"Calibrated on {len(model.calibration.risks):,} held-out predictions")
    else:
        print("No images are left to calibrate on, so --accuracy needs `protect calibrate` first")
