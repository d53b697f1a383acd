"""One call of `fit`, once its files are read: encode, perhaps tune, fit and calibrate."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from torch import Tensor

from protect.classifier.base import Classifier
from protect.classifier.calibration import HeldOut
from protect.classifier.collection import Collection
from protect.classifier.estimation import sample_evenly
from protect.classifier.outlook import Outlook
from protect.classifier.photos import Photos, Role
from protect.classifier.preset import ADAPTED, FROZEN, HEAD_TRAINERS, HeadClassifier, Recipe
from protect.classifier.saved_model import Options, SavedModel
from protect.classifier.templates import fitting_templates
from protect.classifier.tower import Tower, open_backbones
from protect.configs.merge import flatten
from protect.console import say
from protect.datasets.base import Datum
from protect.encoders.hardware import choose_device, named_device
from protect.encoders.image_files import Picture
from protect.forecast import describe_wait
from protect.guest import borrowed_generators
from protect.hierarchy.reading import Reading
from protect.hierarchy.tree import Tree
from protect.labelled import encode_photos
from protect.model import Model
from protect.trainers.classifier import MethodClassifier
from protect.trainers.config import build_config, preprocessing_of
from protect.trainers.method import Method
from protect.trainers.methods.lora_head import LoRAHead
from protect.trainers.native import native_trainer
from protect.tuning import Tuning
from protect.unlabelled import encode_unlabelled

MOST_ADAPTED_ON = 2500  # photos; the head learns from them all
GOOD_ENOUGH = 97.0  # a held-out accuracy past which adapters would have too few mistakes to learn from
TELLING_NAMES = 0.5  # the weight that photos give their names: real ones get 0.7 or more, and ids less than 0.4


@dataclass(frozen=True)
class Images:
    train: Sequence[Datum]
    spare: Sequence[Datum]  # only to calibrate on
    unlabelled: Sequence[Picture]
    reading: Reading | None


class Job:
    def __init__(
        self, recipe: dict[str, Any], tree: Tree, images: Images, device: str, batch_size: int, options: Options
    ) -> None:
        self.recipe, self.tree, self.images, self.batch_size, self.options = recipe, tree, images, batch_size, options
        self.cfg = cfg = build_config(recipe)
        self.trainer: str = cfg.TRAINER.NAME
        self.has_head = self.trainer in HEAD_TRAINERS
        if self.trainer == FROZEN and cfg.USE_CUDA:
            place = named_device(device)
        elif (place := choose_device(cfg.USE_CUDA)).type != device and device != "auto":
            raise ValueError(f"{self.trainer} trains on {place} here, and not on {device!r}.")
        backbones = open_backbones(cfg.MODEL.BACKBONE.NAME, cfg.MODEL.PRECISION, place, preprocessing_of(cfg))
        if not self.has_head and (len(backbones) > 1 or options.by_frequency):
            raise ValueError(f"A second backbone and a class prior are for the presets, and not for {self.trainer}.")
        self.tower = Tower(backbones, with_blocks=self.has_head)

    def fit(self, calibrate: bool, must_tune: bool) -> Model:
        """Unless it `must_tune`, `best` leaves a tower that is good enough as it is."""
        if not self.images.train:
            return self._model(self._zero_shot(), None, None)
        if self.has_head:
            self._head_recipe().reader.prompts(self.tree)  # a name that is too long must not end the call after hours
        if self.trainer == FROZEN:
            return self._with_head(self.tower, self._collection(), calibrate)

        if any(item.held is not None for item in (*self.images.train, *self.images.spare)):
            raise ValueError(f"{self.trainer} reads its images from files. Give their paths, or use the fast preset.")
        method = self._untrained_method()  # which refuses a backbone that does not suit it, at once
        if self.trainer != ADAPTED:
            return self._tune(method, self._collection(), calibrate)
        return self._best(method, calibrate, must_tune)

    def _best(self, method: Method, calibrate: bool, must_tune: bool) -> Model:
        count = sum(map(len, (self.images.train, self.images.spare, self.images.unlabelled)))
        say(describe_wait(self.tower, count, self.cfg.OPTIM.MAX_EPOCH * min(len(self.images.train), MOST_ADAPTED_ON)))
        collection = self._collection()
        self.options = replace(self.options, templates=fitting_templates(self.tower.backbones[0], collection))
        learner = self._head_recipe().learner(collection)
        held_out = None if must_tune else learner.cross_validate()
        if held_out and Outlook.of(self.tree, held_out).accuracy >= GOOD_ENOUGH:
            say(f"Over {GOOD_ENOUGH:.0f}% of the held-out photos are right already, so the image tower stays as it is")
            self.trainer = FROZEN
            return self._with_head(self.tower, collection, calibrate)
        if learner.names.scale < TELLING_NAMES * method.backbone.logit_scale:
            self.recipe = {"TRAINER.LORA.BY_NAME": False} | self.recipe
            self.cfg = build_config(self.recipe)
        return self._tune(method, collection, calibrate)

    def _head_recipe(self, unlabelled: Tensor | None = None) -> Recipe:
        return Recipe.of(self.tower.backbones[0], self.options, unlabelled)

    def _untrained_method(self) -> Method:
        method_class = native_trainer(self.trainer).method_class
        with borrowed_generators():
            return method_class.from_settings(dict(flatten(self.cfg)), self.tower.backbones[0], self.tree.leaf_texts)

    def _zero_shot(self) -> Classifier:
        if self.has_head:
            return HeadClassifier.zero_shot(self.tower, self.tree, self._head_recipe())
        if not (method := self._untrained_method()).is_zero_shot:
            raise ValueError(f"{self.trainer} needs images to train on. Without --trainer, the model is zero-shot.")
        return MethodClassifier(method, self.tree)

    def _collection(self) -> Collection:
        """Through the frozen towers."""
        images = self.images
        photos = encode_photos(self.tower, [*images.train, *images.spare], self.tree, self.batch_size, images.reading)
        spare_paths = {item.impath for item in images.spare}
        roles = torch.tensor([Role.SPARE if path in spare_paths else Role.SHOT for path in photos.paths])
        return Collection(replace(photos, roles=roles).without_copies(), self.tree, self.tower.layout)

    def _with_head(self, tower: Tower, collection: Collection, calibrate: bool, epochs: int = 0) -> Model:
        unlabelled = encode_unlabelled(tower, self.images.unlabelled, collection.photos, self.batch_size)
        classifier, held_out = HeadClassifier.fit(tower, collection, self._head_recipe(unlabelled), calibrate)
        return self._model(classifier, held_out, collection.photos, epochs, unlabelled)

    def _photos_to_tune_on(self, method: Method, collection: Collection, calibrate: bool) -> Tensor:
        """Some shots are kept out, unless there are spare photos enough to calibrate on."""
        generator = torch.Generator().manual_seed(self.options.seed)
        is_tuned_on = collection.photos.is_fitted_on & (not method.is_zero_shot)
        if calibrate and not method.is_zero_shot:
            aside = collection.set_aside(generator, method.scores_any_name)
            is_tuned_on &= ~aside
            if aside.any():
                say(f"{int(aside.sum()):,} images are kept out of the training steps, to calibrate on")
        if self.has_head:
            (rows,) = is_tuned_on.nonzero(as_tuple=True)
            chosen = rows[sample_evenly(collection.photos.targets[rows], MOST_ADAPTED_ON, generator)]
            return torch.zeros_like(is_tuned_on).index_fill_(0, chosen, True)
        return is_tuned_on

    def _tune(self, method: Method, frozen: Collection, calibrate: bool) -> Model:
        is_tuned_on = self._photos_to_tune_on(method, frozen, calibrate)
        item_at = {item.impath: item for item in (*self.images.train, *self.images.spare)}
        items = [item_at[path] for path in frozen.photos.paths]
        tuning = Tuning(self.recipe, method.backbone, self.tree, list(compress(items, is_tuned_on.tolist())))
        method, epochs = (method, 0) if method.is_zero_shot else tuning.run()

        tower = replace(self.tower, adapters=method.tower.adapters) if isinstance(method, LoRAHead) else None
        encoder = tower or MethodClassifier(method, self.tree)
        roles = torch.where(is_tuned_on, Role.SEEN, frozen.photos.roles if tower else Role.SPARE)
        photos = replace(encode_photos(encoder, items, self.tree, self.batch_size, None), roles=roles)
        if tower:
            model = self._with_head(tower, Collection(photos, self.tree, tower.layout, frozen.links), calibrate, epochs)
        else:
            classifier = MethodClassifier(method, self.tree, photos)
            held_out = Collection(photos, self.tree, classifier.layout, frozen.links).scored_by(classifier.score)
            model = self._model(classifier, held_out if calibrate else None, photos, epochs)
        tuning.discard()
        return model

    def _model(
        self,
        classifier: Classifier,
        held_out: HeldOut | None,
        photos: Photos | None,
        epochs: int = 0,
        unlabelled: Tensor | None = None,
    ) -> Model:
        settings = native_trainer(self.trainer).model_settings(self.cfg) | {"TRAINER.NAME": self.trainer}
        if self.has_head and self.cfg.MODEL.PRECISION == "int8":  # so it runs as it was fitted
            settings["MODEL.PRECISION"] = "int8"
        saved = SavedModel.of(settings, classifier.backbones, self.tree, {}, epochs)
        saved = replace(saved, options=self.options, unlabelled=unlabelled)
        return Model(saved, classifier, self.batch_size).after(classifier, held_out, photos)
