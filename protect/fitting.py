"""From a user's images and taxonomy to a calibrated model."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import Any

import torch
from yacs.config import CfgNode

from protect.classifier.base import Classifier
from protect.classifier.calibration import HeldOut
from protect.classifier.collection import Collection
from protect.classifier.estimation import sample_evenly
from protect.classifier.names import NameReader
from protect.classifier.photos import Photos, Role
from protect.classifier.preset import HEAD_TRAINERS, HeadClassifier, Recipe
from protect.classifier.saved_model import Options, SavedModel
from protect.classifier.tower import Tower, open_backbones
from protect.configs.merge import BUNDLED, canonical, flatten, read_settings
from protect.console import say, speaking_aside
from protect.datasets.base import INNER_LABEL, Datum
from protect.datasets.own import place_in_tree, understood
from protect.datasets.splits import pick_shots
from protect.encoders.hardware import choose_device, named_device
from protect.guest import borrowed_generators, on_our_terms
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import Tree
from protect.labelled import BATCH_SIZE, PathLike, encode_photos, labelled_from, taxonomy_of
from protect.model import Model
from protect.trainers.classifier import MethodClassifier
from protect.trainers.config import build_config, preprocessing_of
from protect.trainers.method import Method
from protect.trainers.methods.lora_head import LoRAHead
from protect.trainers.native import native_trainer
from protect.trainers.plugins import load_plugins
from protect.tuning import Tuning

PRESETS = dict(zip(("fast", "best"), HEAD_TRAINERS, strict=True))
DEFAULT_BACKBONE = "ViT-B-16-SigLIP2"  # of the presets and of a model without images
MAX_SPARE = 600
FEWEST_TO_CROSS_VALIDATE = 4  # shots; below that, the fast preset also encodes spare images


@on_our_terms()
@speaking_aside()
def fit(
    images: Any = None,
    tree: PathLike | Tree | None = None,
    *,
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
    job = _Job(
        recipe, taxonomy, device, batch_size, reading, Options(by_frequency=class_prior == "training", seed=seed)
    )
    say(f"Read {understood(labelled, taxonomy)}")
    _report_coverage(taxonomy, train)

    has_enough_shots = job.trainer == PRESETS["fast"] and (shots or 0) >= FEWEST_TO_CROSS_VALIDATE
    model = job.fit(train, _spare_images(items, train, seed) if calibrate and not has_enough_shots else [], calibrate)
    say(model.describe_calibration())
    return model


def _recipe(preset: str, trainer: str | None, has_images: bool) -> dict[str, Any]:
    if preset not in PRESETS:
        raise ValueError(f"The preset must be {' or '.join(PRESETS)}, not {preset!r}.")
    trainer = trainer or PRESETS[preset if has_images else "fast"]
    if trainer in HEAD_TRAINERS:
        name = next(name for name, own in PRESETS.items() if own == trainer)
        return read_settings(BUNDLED / "fit" / f"{name}.yaml") | {"MODEL.BACKBONE.NAME": DEFAULT_BACKBONE}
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


class _Job:
    """One call of `fit`, once its files are read."""

    def __init__(
        self,
        recipe: dict[str, Any],
        tree: Tree,
        device: str,
        batch_size: int,
        reading: Reading | None,
        options: Options,
    ) -> None:
        self.recipe, self.tree, self.batch_size, self.reading, self.options = recipe, tree, batch_size, reading, options
        self.cfg: CfgNode = build_config(recipe)
        cfg, self.trainer = self.cfg, self.cfg.TRAINER.NAME
        self.has_head = self.trainer in HEAD_TRAINERS
        if self.trainer == PRESETS["fast"] and cfg.USE_CUDA:
            place = named_device(device)
        elif (place := choose_device(cfg.USE_CUDA)).type != device and device != "auto":
            raise ValueError(f"{self.trainer} trains on {place} here, and not on {device!r}.")
        backbones = open_backbones(cfg.MODEL.BACKBONE.NAME, cfg.MODEL.PRECISION, place, preprocessing_of(cfg))
        if not self.has_head and (len(backbones) > 1 or options.by_frequency):
            raise ValueError(f"A second backbone and a class prior are for the presets, and not for {self.trainer}.")
        self.tower = Tower(backbones, with_blocks=self.has_head)
        self.head_recipe = Recipe(NameReader(backbones[0]), options.by_frequency, options.seed)

    def fit(self, train: Sequence[Datum], spare: Sequence[Datum], calibrate: bool) -> Model:
        if self.trainer != PRESETS["fast"] and train:
            return self._tune(train, spare, calibrate)
        if not train and not self.has_head:
            if not (method := self._untrained_method()).is_zero_shot:
                raise ValueError(f"{self.trainer} needs images to train on. Without --trainer, the model is zero-shot.")
            return self._model(MethodClassifier(method, self.tree), None, None)
        if not train:
            return self._model(HeadClassifier.zero_shot(self.tower, self.tree, self.head_recipe), None, None)
        self.head_recipe.reader.prompts(self.tree)  # a name that is too long must not end the call after hours
        photos = self._encode(self.tower, train, spare)
        collection = Collection(photos, self.tree, self.tower.layout)
        return self._model(*HeadClassifier.fit(self.tower, collection, self.head_recipe, calibrate), photos)

    def _untrained_method(self) -> Method:
        method_class = native_trainer(self.trainer).method_class
        with borrowed_generators():
            return method_class.from_settings(dict(flatten(self.cfg)), self.tower.backbones[0], self.tree.leaf_texts)

    def _encode(self, encoder: Tower | Classifier, train: Sequence[Datum], spare: Sequence[Datum]) -> Photos:
        photos = encode_photos(encoder, [*train, *spare], self.tree, self.batch_size, self.reading)
        spare_paths = {item.impath for item in spare}
        roles = torch.tensor([Role.SPARE if path in spare_paths else Role.SHOT for path in photos.paths])
        return replace(photos, roles=roles).without_copies()

    def _tune(self, train: Sequence[Datum], spare: Sequence[Datum], calibrate: bool) -> Model:
        """Some shots are kept out of the training, unless there are spare photos enough to calibrate on."""
        if any(item.held is not None for item in (*train, *spare)):
            raise ValueError(f"{self.trainer} reads its images from files. Give their paths, or use the fast preset.")
        method = self._untrained_method()  # which refuses a backbone that does not suit it, at once
        frozen = self._encode(self.tower, train, spare)
        collection = Collection(frozen, self.tree, self.tower.layout)
        is_tuned_on = frozen.is_fitted_on & (not method.is_zero_shot)
        if calibrate and not method.is_zero_shot:
            aside = collection.set_aside(torch.Generator().manual_seed(self.options.seed), method.scores_any_name)
            is_tuned_on &= ~aside
            if aside.any():
                say(f"{int(aside.sum()):,} images are kept out of the training steps, to calibrate on")
        item_at = {item.impath: item for item in (*train, *spare)}
        items = [item_at[path] for path in frozen.paths]
        tuning = Tuning(self.recipe, method.backbone, self.tree, list(compress(items, is_tuned_on.tolist())))
        method, epochs = (method, 0) if method.is_zero_shot else tuning.run()

        tower = replace(self.tower, adapters=method.tower.adapters) if isinstance(method, LoRAHead) else None
        encoder = tower or MethodClassifier(method, self.tree)
        roles = torch.where(is_tuned_on, Role.SEEN, frozen.roles if tower else Role.SPARE)
        photos = replace(encode_photos(encoder, items, self.tree, self.batch_size, None), roles=roles)
        classifier: Classifier
        if tower:
            collection = Collection(photos, self.tree, tower.layout, collection.links)
            classifier, held_out = HeadClassifier.fit(tower, collection, self.head_recipe, calibrate)
        else:
            classifier = MethodClassifier(method, self.tree, photos)
            held_out = Collection(photos, self.tree, classifier.layout, collection.links).scored_by(classifier.score)
        model = self._model(classifier, held_out if calibrate else None, photos, epochs)
        tuning.discard()
        return model

    def _model(self, classifier: Classifier, held_out: HeldOut | None, photos: Photos | None, epochs: int = 0) -> Model:
        settings = native_trainer(self.trainer).model_settings(self.cfg) | {"TRAINER.NAME": self.trainer}
        saved = SavedModel.of(settings, classifier.backbones, self.tree, {}, epochs)
        return Model(replace(saved, options=self.options), classifier, self.batch_size).after(
            classifier, held_out, photos
        )
