"""A trained classifier over a tree: save it, load it, predict with it, measure it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from protect import prediction
from protect.assessment import Assessment, assess
from protect.classifier.saved_model import DESCRIPTION_FILE, NAME_KEYS, SavedModel, assign_tensors, learned_tensors
from protect.configs.merge import canonical, flatten
from protect.datasets.base import INNER_LABEL, Datum
from protect.datasets.own import place_in_tree, read_labelled
from protect.encoders.image_files import UnreadableImageError
from protect.hierarchy.calibration import Calibration
from protect.hierarchy.decoding import Decoder, cut_at_depth
from protect.hierarchy.files import read_tree
from protect.hierarchy.tree import Tree
from protect.prediction import BATCH_SIZE, WORKERS, Prediction, Question
from protect.trainers.config import build_backbone, build_config
from protect.trainers.inference import Scorer, stream_inputs
from protect.trainers.loading import find_model
from protect.trainers.method import Method
from protect.trainers.native import MODEL_NAME, MethodTrainer, assign_upstream
from protect.trainers.plugins import load_plugins
from protect.trainers.registry import TRAINER_REGISTRY
from protect.trainers.upstream import read_checkpoint

PathLike = str | os.PathLike[str]
# How a model of ours runs may be changed on loading. What it is may not.
RUNTIME_KEYS = {"MODEL.PRECISION", "USE_CUDA", "MODEL.BACKBONE.NAME"}


class Model:
    def __init__(self, saved: SavedModel, method: Method) -> None:
        self._saved, self.method = saved, method.eval()
        self.tree = saved.tree.to(method.backbone.device)
        self.calibration = saved.calibration
        self._scorer = lru_cache(maxsize=8)(lambda texts: Scorer(method, texts))

    @property
    def settings(self) -> dict[str, Any]:
        return self._saved.settings

    def save(self, path: PathLike, overwrite: bool = False) -> None:
        check_destination(Path(path), overwrite)
        replace(self._saved, calibration=self.calibration).save(Path(path))

    def predict(self, images: Any, labels: Sequence[str] | None = None, **options: Any) -> list[Prediction]:
        """`stream` as a list. An unreadable image raises."""
        results = []
        for result in self.stream(images, labels, **options):
            if isinstance(result, UnreadableImageError):
                raise result
            results.append(result)
        return results

    def stream(
        self,
        images: Any,
        labels: Sequence[str] | None = None,
        *,
        depth: int | None = None,
        under: str | None = None,
        accuracy: float | None = None,
        top: int = 1,
    ) -> Iterator[Prediction | UnreadableImageError]:
        """Label files, folders, PIL images or tensors, yielding an error in the place of an unreadable one.

        The answer is a leaf, or one of `labels`, or a node at `depth`, or a leaf `under` a node. With `accuracy`
        it is the deepest node that is right at least that often on images like those calibrated on.
        """
        if sum(option is not None for option in (labels, depth, under)) > 1:
            raise ValueError("Give only one of labels, depth and under.")
        if accuracy is not None and (labels, under) != (None, None):
            raise ValueError(
                "The accuracy is calibrated over the whole tree, so it cannot be kept with labels or under."
            )
        if top < 1 or (depth is not None and depth < 1):
            raise ValueError("top and depth count from 1.")
        return prediction.answer(self.method, self._question(labels, depth, under, accuracy), images, top)

    def _question(
        self, labels: Sequence[str] | None, depth: int | None, under: str | None, accuracy: float | None
    ) -> Question:
        tree, options = self.tree, None
        if labels is not None:
            if isinstance(labels, str) or not labels or not all(label.strip() for label in labels):
                raise ValueError("labels must be a list of one or more names, none of them empty.")
            nodes = {label: tree.find(label) if tree.matches(label) else None for label in labels}
            options = [node for node in nodes.values() if node is not None]
            if len(options) < len(nodes):
                paths = [[label] if node is None else tree.path(node) for label, node in nodes.items()]
                texts = tuple(label if node is None else tree.texts[node] for label, node in nodes.items())
                return prediction.by_name(paths, self._scorer(texts))
        elif depth is not None:
            options = cut_at_depth(tree, depth).nonzero().flatten().tolist()
        elif under is not None:
            top_one = torch.tensor(tree.find(under, prefer_leaf=False), device=tree.leaves.device)
            options = tree.leaves[tree.contains(top_one, tree.leaves)].tolist()
        if accuracy is not None and not self.calibration:
            raise ValueError(
                "This model is not calibrated, so it cannot promise an accuracy. "
                "Run `protect calibrate` on labelled images that it was not trained on."
            )
        calibration = self.calibration or Calibration(1.0, [])
        threshold = None if accuracy is None else calibration.threshold(accuracy)
        decoder = Decoder(tree, options, calibration.temperature, threshold)
        return prediction.by_tree(tree, self._scorer(tuple(tree.leaf_texts)), decoder)

    def calibrate(self, images: PathLike | Sequence[Datum]) -> None:
        """Replace the calibration with one on labelled images that the model was not trained on."""
        items = [item for item in self._labelled(images) if item.label != INNER_LABEL]
        if not items:
            raise ValueError("Calibration needs images that are labelled with leaves.")
        scorer = self._scorer(tuple(self.tree.leaf_texts))
        batches = stream_inputs(self.method, [item.impath for item in items], BATCH_SIZE, WORKERS)
        logits = torch.cat([scorer(inputs) for inputs in batches])
        labels = torch.tensor([item.label for item in items], device=logits.device)
        self.calibration = Calibration.fit(self.tree, logits, labels)

    def evaluate(self, images: PathLike, report: PathLike | None = None) -> dict[str, Any]:
        """Every figure on labelled images, in percent. `report` names an HTML page to write as well."""
        assessment = self.assess(images)
        if report:
            from protect.report import write_report

            write_report(assessment, Path(report))
        return assessment.metrics

    def assess(self, images: PathLike) -> Assessment:
        return assess(self.method, self.tree, self.calibration, self._labelled(images), self.settings)

    def _labelled(self, images: PathLike | Sequence[Datum]) -> Sequence[Datum]:
        return place_in_tree(read_labelled(images), self.tree) if isinstance(images, str | os.PathLike) else images


def check_destination(path: Path, overwrite: bool) -> None:
    if (path / DESCRIPTION_FILE).exists():
        if not overwrite:
            raise FileExistsError(f"{path} already holds a model. Choose another folder, or replace it with --force.")
    elif path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise FileExistsError(f"{path} exists and is no model. A model needs a folder of its own.")


def native_trainer(name: str) -> type[MethodTrainer]:
    trainer = TRAINER_REGISTRY.get(name)
    if not issubclass(trainer, MethodTrainer):
        raise ValueError(f"{name} is a Dassl-style trainer, which only `protect train` can run.")
    return trainer


def load(path: PathLike, tree: PathLike | Tree | None = None, settings: Mapping[str, Any] | None = None) -> Model:
    """Open a saved model, a run's folder or an upstream checkpoint, on its own tree or on another.

    An upstream checkpoint records neither its classes nor its config, so it needs `tree` and `settings`.
    """
    load_plugins()
    found, settings = find_model(Path(path)), canonical(settings or {})
    other_tree = tree if tree is None or isinstance(tree, Tree) else read_tree(Path(tree))
    if isinstance(found, Path):
        return _load_upstream(found, other_tree, settings)

    if fixed := sorted(set(settings) - RUNTIME_KEYS):
        raise ValueError(f"{path} records its own settings, so {', '.join(fixed)} cannot be set.")
    method_class = native_trainer(found.settings["TRAINER.NAME"]).method_class
    own = {key: found.settings[key] for key in NAME_KEYS}
    backbone = build_backbone(build_config(own | settings | {"SEED": 0}), found.preprocessing)
    found.check_backbone(backbone)
    # Built on the classes that it was trained on, which is what its tensors' shapes follow.
    method = method_class.from_settings(found.settings, backbone, found.tree.leaf_texts)
    assign_tensors(nn.ModuleDict({MODEL_NAME: method}), found.tensors, path)
    return Model(replace(found, tree=other_tree, calibration=None) if other_tree else found, method)


def _load_upstream(path: Path, tree: Tree | None, settings: dict[str, Any]) -> Model:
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
    method = trainer.method_class.from_settings(dict(flatten(cfg)), backbone, tree.leaf_texts)
    assign_upstream(method, tensors, path)
    learned = learned_tensors(nn.ModuleDict({MODEL_NAME: method}))
    return Model(SavedModel.of(trainer.model_settings(cfg), backbone, tree, learned), method)
