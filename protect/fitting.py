"""From a user's images and taxonomy to a calibrated model."""

import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from protect.classifier.estimation import sample_evenly
from protect.classifier.preset import FROZEN, HEAD_TRAINERS
from protect.classifier.saved_model import Options
from protect.configs.merge import BUNDLED, canonical, read_settings
from protect.console import say, speaking_aside
from protect.datasets.base import INNER_LABEL, Datum
from protect.datasets.own import place_in_tree, understood
from protect.datasets.splits import pick_shots
from protect.encoders.crowding import sharing_cores
from protect.fit_job import Images, Job
from protect.guest import on_our_terms
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import Tree
from protect.labelled import BATCH_SIZE, PathLike, labelled_from, taxonomy_of
from protect.model import Model
from protect.trainers.method import Method
from protect.trainers.native import native_trainer
from protect.trainers.plugins import load_plugins
from protect.unlabelled import sample_unlabelled

PRESETS = dict(zip(("fast", "best"), HEAD_TRAINERS, strict=True))
DEFAULT_BACKBONE = "ViT-B-16-SigLIP2"  # of the presets and of a model without images
BEST_BACKBONES = f"{DEFAULT_BACKBONE}+vit_base_patch14_dinov2.lvd142m"
PRESET_PRECISION = "int8"
MAX_SPARE = 600
FEWEST_TO_CROSS_VALIDATE = 4  # shots; below that, the fast preset also encodes spare images


@on_our_terms()
@speaking_aside()
def fit(
    images: Any = None,
    tree: PathLike | Tree | None = None,
    *,
    unlabelled: Any = None,
    shots: int | None = None,
    preset: str = "fast",
    trainer: str | None = None,
    backbone: str | None = None,
    seed: int = 1,
    class_prior: str = "even",
    calibrate: bool = True,
    device: str = "auto",
    batch_size: int = BATCH_SIZE,
    reading: Reading | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Model:
    """Train on class folders, a list, a table or pairs of image and label. With only a tree, the model is zero-shot.

    `tree` is a tree file or "wordnet"; without it the folders are the tree. `settings` are config keys.
    The presets also learn from `unlabelled` images, in any form that `predict` takes.
    An interrupted call resumes when it is repeated.
    """
    load_plugins()
    if seed < 0 or batch_size < 1 or (shots is not None and shots < 1):
        raise ValueError("The seed counts from 0, and the shots and the batch size from 1.")
    if class_prior not in ("even", "training"):
        raise ValueError(f"The class prior must be even or training, not {class_prior!r}.")
    labelled = [] if images is None else labelled_from(images, reading)
    taxonomy = taxonomy_of(labelled, tree, reading)
    items = place_in_tree(labelled, taxonomy, reading)
    train = pick_shots(items, shots or 0, random.Random(seed))

    given = {"TRAINER.NAME": trainer, "MODEL.BACKBONE.NAME": backbone, "DATASET.NUM_SHOTS": shots, "SEED": seed}
    chosen: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
    chosen |= canonical(settings or {})
    recipe = _recipe(preset, chosen.get("TRAINER.NAME"), bool(train)) | chosen
    if device == "cpu":
        recipe["USE_CUDA"] = False
    if unlabelled is not None and not (train and recipe["TRAINER.NAME"] in HEAD_TRAINERS):
        raise ValueError("Unlabelled images are for the presets, beside some labelled ones.")
    has_enough_shots = recipe["TRAINER.NAME"] == FROZEN and (shots or 0) >= FEWEST_TO_CROSS_VALIDATE
    spare = _spare_images(items, train, seed) if calibrate and not has_enough_shots else []
    others = [] if unlabelled is None else sample_unlabelled(unlabelled, seed)
    options = Options(by_frequency=class_prior == "training", seed=seed)
    job = Job(recipe, taxonomy, Images(train, spare, others, reading), device, batch_size, options)
    say(f"Read {understood(labelled, taxonomy)}")
    _report_coverage(taxonomy, train)

    with sharing_cores():
        model = job.fit(calibrate, must_tune="TRAINER.NAME" in chosen)
    say(model.describe_calibration())
    return model


def _recipe(preset: str, trainer: str | None, has_images: bool) -> dict[str, Any]:
    if preset not in PRESETS:
        raise ValueError(f"The preset must be {' or '.join(PRESETS)}, not {preset!r}.")
    backbone = BEST_BACKBONES if preset == "best" and has_images else DEFAULT_BACKBONE
    trainer = trainer or PRESETS[preset if has_images else "fast"]
    if trainer in HEAD_TRAINERS:
        name = next(name for name, own in PRESETS.items() if own == trainer)
        own = {"MODEL.BACKBONE.NAME": backbone, "MODEL.PRECISION": PRESET_PRECISION}
        return read_settings(BUNDLED / "fit" / f"{name}.yaml") | own
    method = native_trainer(trainer).method_class
    costs_by_image = method.prompts_images or method.logits is not Method.logits
    return read_settings(BUNDLED / "fit" / ("image.yaml" if costs_by_image else "text.yaml"))


def _report_coverage(tree: Tree, train: Sequence[Datum]) -> None:
    seen = {item.label for item in train}
    if train and (unseen := [tree.names[leaf] for label, leaf in enumerate(tree.leaf_nodes) if label not in seen]):
        say(f"{len(unseen)} leaves have no images, and are known by their names alone: {', '.join(unseen[:10])}")
    if coarse := sum(item.label == INNER_LABEL for item in train):
        say(f"{coarse} images are labelled with an inner node, and train the levels above it")


def _spare_images(items: Sequence[Datum], train: Sequence[Datum], seed: int) -> list[Datum]:
    """An even sample of the images that are labelled with leaves and are not trained on."""
    trained_on = set(train)
    spare = [item for item in items if item not in trained_on and item.label != INNER_LABEL]
    labels = torch.tensor([item.label for item in spare], dtype=torch.long)
    return [spare[index] for index in sample_evenly(labels, MAX_SPARE, torch.Generator().manual_seed(seed)).tolist()]
